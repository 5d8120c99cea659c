/** The report's types. `npm run types` generates them from `thunderlab/report/schema.py`. */
import type * as Generated from "../report.schema";

export type * from "../report.schema";

/** `redactions` come only from a kernel: each path that an export overwrites, and with what. */
export type Report = Generated.Report & { redactions?: [(string | number)[], unknown][] };

export type Phase = Generated.Stage["phase"];
export type FlowPhase = Generated.Dataflow["phase"];
export type Part = keyof Generated.Seconds;
export type Transform = Pick<Generated.Extension, "name" | "description" | "enabled">;

/** What a click selects. With `other`, the question is why the two are not fused. */
export type Target = Generated.Target & { other?: Generated.Target };
