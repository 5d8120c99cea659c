/** Builds the viewer into thunderlab/static, and the plugin into extension/lib for jupyter-builder. */
import { copyFileSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { resolve } from "node:path";
import { gzipSync } from "node:zlib";
import Ajv from "ajv";
import standaloneCode from "ajv/dist/standalone/index.js";
import { build } from "esbuild";

const STATIC = "thunderlab/static";
const SCHEMA = "extension/report.schema.json";
const packages = new Set();

/** Turns a style sheet and its imports into one string. */
const styleAsText = {
  name: "style-as-text",
  setup(builder) {
    builder.onLoad({ filter: /\.css$/ }, async ({ path }) => {
      if (path.includes("node_modules")) return { contents: "", loader: "empty" };
      const { outputFiles } = await build({
        entryPoints: [path],
        bundle: true,
        minify: true,
        write: false,
      });
      return { contents: outputFiles[0].text, loader: "text" };
    });
  },
};

/** Compiles the report's schema ahead of time, since saved pages forbid `eval`. */
const validators = {
  name: "validators",
  setup(builder) {
    builder.onResolve({ filter: /^thunderlab:validators$/ }, () => ({ path: resolve(SCHEMA) }));
    builder.onLoad({ filter: /report\.schema\.json$/ }, ({ path }) => {
      const ajv = new Ajv({ code: { source: true, esm: true }, inlineRefs: false });
      ajv.addSchema(JSON.parse(readFileSync(path, "utf8")), "report");
      const contents = standaloneCode(ajv, {
        isReport: "report#/definitions/Report",
        isComparison: "report#/definitions/RunComparison",
      });
      return { contents, loader: "js" };
    });
  },
};

const common = {
  bundle: true,
  format: "esm",
  target: "es2022",
  loader: { ".html": "text", ".gz": "binary" },
  plugins: [styleAsText, validators],
};

async function bundled(entry, more = {}) {
  const options = { entryPoints: [entry], minify: true, write: false, metafile: true, ...more };
  const { outputFiles, metafile } = await build({ ...common, ...options });
  for (const input of Object.keys(metafile.inputs)) {
    const folder = /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(input)?.[0];
    if (folder) packages.add(folder);
  }
  return outputFiles[0].text;
}

/** The bundle travels alone in saved pages, so it carries the notices of what it holds. */
function licences() {
  const notices = [...packages].sort().map((folder) => {
    const { name, license } = JSON.parse(readFileSync(`${folder}/package.json`, "utf8"));
    const file = readdirSync(folder).find((entry) => /^licen[cs]e/i.test(entry));
    return `${name} (${license})\n${file ? readFileSync(`${folder}/${file}`, "utf8") : ""}`;
  });
  return `/*\n${notices.join("\n\n").replaceAll("*/", "* /")}\n*/`;
}

// A page opened from a file may not start a module as a worker.
const worker = await bundled("extension/viewer/graph/worker.ts", {
  format: "iife",
  define: { "import.meta.url": "location.href" },
});
const define = { LAYOUT_WORKER: JSON.stringify(worker), global: "globalThis" };
const viewer = await bundled("extension/viewer/index.ts", { define });

mkdirSync(STATIC, { recursive: true });
writeFileSync(`${STATIC}/viewer.js.gz`, gzipSync(viewer + licences()));
writeFileSync(`${STATIC}/widget.js`, await bundled("extension/kernel/widget.ts"));
copyFileSync("extension/viewer/page.html", `${STATIC}/page.html`);

rmSync("extension/lib", { recursive: true, force: true });
await build({
  ...common,
  entryPoints: ["extension/lab/index.ts"],
  outdir: "extension/lib",
  external: ["@jupyterlab/*", "@lumino/*"],
  splitting: true,
});
