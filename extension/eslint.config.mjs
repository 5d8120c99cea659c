import typescript from "typescript-eslint";

export default typescript.config(
  { ignores: ["**/lib/", "**/*.mjs"] },
  typescript.configs.recommendedTypeChecked,
  typescript.configs.stylistic,
  { languageOptions: { parserOptions: { projectService: true } } },
);
