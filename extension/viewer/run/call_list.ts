/** The run's compiled calls, each a way into the views of its replay. */
import type { Context } from "../context";
import { attrs, button, el, table } from "../dom";
import { time } from "../format";
import type { CompiledCall } from "../schema";

export function callLink({ host }: Context, call: number): HTMLElement {
  const [name, entry] = [host.calls.described(call)?.name, host.calls.entry(call)];
  if (!entry) return attrs(el("span", "", name), { title: "This call's report was not saved." });
  return button("link", () => host.open(entry, "overview"), name);
}

export function callList(context: Context): HTMLElement | false {
  const calls = context.report.calls ?? [];
  const cells = ({
    id,
    mode,
    sizes,
    calls: count,
    calls_at_sizes: usual,
    seconds,
  }: CompiledCall) => [
    callLink(context, id),
    el("span", "tag", mode),
    attrs(el("span", "mono faint clip", sizes), {
      title: `${sizes}, in ${usual} of its ${count} calls`,
    }),
    count.toLocaleString("en"),
    time(seconds),
  ];
  const rows = table(["Compiled call", "Mode", "Usual sizes", ">Calls", ">Time"], calls, cells, 6);
  return calls.length > 0 && el("section", "section call-list", rows);
}
