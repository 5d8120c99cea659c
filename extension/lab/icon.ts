import { LabIcon } from "@jupyterlab/ui-components";

export const icon = new LabIcon({
  name: "thunderlab:bolt",
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
    '<path class="jp-icon3" fill="#616161" d="M14.5 1.5 4 14h6.5L9 22.5 20 9.5h-6.8z"/></svg>',
});
