import typescript from "typescript-eslint";

export default typescript.config(
  { ignores: ["**/lib/", "**/*.mjs", "**/report.schema.d.ts"] },
  typescript.configs.recommendedTypeChecked,
  typescript.configs.stylistic,
  { languageOptions: { parserOptions: { projectService: true } } },
);
