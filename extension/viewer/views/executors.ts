/** What if I switch this off? */
import { codeView, plainRows, traceRows } from "../code";
import type { Context } from "../context";
import { copyButton, el, iconButton, note, section, table } from "../dom";
import { count } from "../format";
import { changesTable } from "../run/changes";
import type { Executor } from "../schema";
import { enabledNames, executorSwitch } from "../switches";
import { ownExecutors } from "./extensions";

/** What `set_executors` takes to leave everything as it is. */
function namesWithSkips(executors: Executor[]): string[] {
  return [...executors.flatMap(({ skips = [] }) => skips), ...enabledNames(executors)];
}

function skipped(context: Context, { name, enabled, skips = [] }: Executor): HTMLElement | false {
  if (!enabled || skips.length === 0) return false;
  const names = namesWithSkips(context.report.executors).filter((each) => !skips.includes(each));
  return el(
    "div",
    "row",
    note(`${name} leaves ${count(skips.length, "region")} to the next executor, as tuning chose.`),
    context.action(`Use ${name} everywhere`, { action: "set_executors", names }),
  );
}

function orderButtons(context: Context, executor: Executor): HTMLElement | null {
  const { executors } = context.report;
  const names = enabledNames(executors.filter((e) => e.unavailable === null && e.name !== "torch"));
  const at = names.indexOf(executor.name);
  if (at < 0) return null;
  const move = (symbol: string, word: string, to: number) => {
    const swap = { [executor.name]: names[to], [names[to] ?? ""]: executor.name };
    const moved = namesWithSkips(executors).map((name) => swap[name] ?? name);
    const control = iconButton(symbol, `Move ${executor.name} ${word}`, () =>
      context.host.entry.command({ action: "set_executors", names: moved }),
    );
    control.disabled = !(to in names);
    return context.needsKernel(control);
  };
  return el("span", "nowrap", move("↑", "earlier", at - 1), move("↓", "later", at + 1));
}

function comparison(context: Context): HTMLElement | null {
  const earlier = context.report.comparison;
  if (!earlier) return null;
  const changes = changesTable(["Before", "Now"], earlier.changes);
  const now = context.lookup.finalStage("forward");
  const traces = el(
    "div",
    "pair",
    section(
      `Before: ${earlier.executors.join(", ")}`,
      codeView(context, plainRows(earlier.text), 10),
    ),
    now && section("Now", codeView(context, traceRows(context, now), 10)),
  );
  return el("div", "comparison", section(`You ${earlier.action}`, changes), traces);
}

export function executorsView(context: Context): HTMLElement {
  const { report } = context;
  const usableFirst = report.executors.toSorted(
    (a, b) => Number(a.unavailable !== null) - Number(b.unavailable !== null),
  );
  const rows = table(["Executor", "", ">Operations", ""], usableFirst, (executor) => [
    executorSwitch(context, executor),
    orderButtons(context, executor),
    executor.enabled && executor.unavailable === null ? String(executor.claimed) : "",
    executor.unavailable === null
      ? executor.description
      : el("span", "faint", `Unavailable: ${executor.unavailable}`),
  ]);
  const unfused =
    report.unfused.length > 0 &&
    el(
      "div",
      "row",
      note(`You took ${count(report.unfused.length, "operation")} out of fusion.`),
      context.action("Fuse again", { action: "fuse_again" }),
    );
  const magic = el("code", "magic", report.magic_line);
  return el(
    "div",
    "page",
    ownExecutors(context),
    comparison(context),
    section("The first executor to claim an operation runs it", rows),
    unfused,
    ...report.executors.map((executor) => skipped(context, executor)),
    el(
      "div",
      "row",
      magic,
      copyButton("Copy", () => report.magic_line),
    ),
  );
}
