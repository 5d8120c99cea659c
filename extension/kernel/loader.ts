import type * as Bundle from "../viewer";

export type Viewer = typeof Bundle;

/** Evaluates the gzipped viewer bundle. `viewer/page.html` does the same for saved pages. */
export async function importViewer(gzipped: BlobPart): Promise<Viewer> {
  const stream = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"));
  const source = new Blob([await new Response(stream).blob()], { type: "text/javascript" });
  return (await import(/* webpackIgnore: true */ URL.createObjectURL(source))) as Viewer;
}
