/** The run's compiled calls, each a way into the views of its replay. */
import type { Context } from "../context";
import { attrs, button, el, table } from "../dom";
import { count, time } from "../format";
import type { CompiledCall } from "../schema";
import { verdictLine } from "../switches";

export function callLink({ host }: Context, call: number): HTMLElement {
  const [name, entry] = [host.calls.described(call)?.name, host.calls.entry(call)];
  if (!entry) return attrs(el("span", "", name), { title: "This call's report was not saved." });
  return button("link", () => host.open(entry, "overview"), name);
}

/** Capture itself makes a first call that has side effects, and that counts as compiling. */
export function callTime(seconds: number, leavesOneOut = false): HTMLElement {
  const reason = "A first call with side effects runs in eager, and counts as compiling.";
  if (seconds === 0) return attrs(el("span", "faint nowrap", "in eager"), { title: reason });
  const figure = el("span", "", time(seconds));
  return leavesOneOut ? attrs(figure, { title: `Without the first call. ${reason}` }) : figure;
}

export function sizesNote({
  mode,
  sizes,
  calls,
  calls_at_sizes: usual,
  part_of: whole,
}: CompiledCall): HTMLElement {
  const share =
    usual === calls
      ? calls === 1
        ? "its one call"
        : `all ${count(calls, "call")}`
      : `${usual} of ${count(calls, "call")}`;
  return el(
    "span",
    "sizes",
    el("span", "tag", mode),
    whole !== undefined && el("span", "faint", ` one part of ${whole},`),
    el("span", "faint", sizes ? " replayed at " : " replayed"),
    el("span", "mono", sizes),
    calls > 0 && sizes && el("span", "faint", `, as in ${share}`),
  );
}

/** The costliest call against eager, which the run itself cannot tell. */
export function replayInBrief({ report, host }: Context): HTMLElement | false {
  const call = host.calls.described(report.call);
  if (!call) return false;
  return el(
    "section",
    "section replay",
    el("div", "row", el("b", "", call.name), sizesNote(call)),
    verdictLine(report.verdict, ({ view }) => host.open(host.entry, view)),
  );
}

export function callList(context: Context): HTMLElement | false {
  const calls = context.report.calls ?? [];
  const cells = ({
    id,
    mode,
    sizes,
    calls: times,
    calls_at_sizes: usual,
    timed_calls: timed = times,
    seconds,
  }: CompiledCall) => [
    callLink(context, id),
    el("span", "tag", mode),
    attrs(el("span", "mono faint clip", sizes), {
      title: sizes && `${sizes}, in ${usual} of its ${times} calls`,
    }),
    times.toLocaleString("en"),
    callTime(seconds, timed < times),
  ];
  const rows = table(["Compiled call", "Mode", "Usual sizes", ">Calls", ">Time"], calls, cells, 6);
  return calls.length > 0 && el("section", "section call-list", rows);
}
