import style from "./style.css";

/** Adds the style sheet to the document or shadow root that holds `element`, once. */
export function addStyle(element: Element): void {
  const root = element.getRootNode();
  const parent = root instanceof ShadowRoot ? root : document.head;
  if (parent.querySelector("style[data-thunderlab]")) return;
  const sheet = document.createElement("style");
  sheet.dataset.thunderlab = "";
  sheet.textContent = style;
  parent.append(sheet);
}
