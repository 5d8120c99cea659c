/** Where does my kernel or transform apply, is it right, and is it worth it? */
import type { Context } from "../context";
import { attrs, button, el, note, section, table, type Child } from "../dom";
import { count } from "../format";
import { changesTable } from "../run/changes";
import type { Extension, Place } from "../schema";
import { executorSwitch, transformSwitch, transformsOf } from "../switches";
import { chooseStage } from "./stages";

/** The same reason recurs in each layer, so there is one row for each reason. */
function places(context: Context, what: string, found: Place[]): HTMLElement | false {
  const reasons = [...new Set(found.map((place) => place.reason))];
  const cells = (reason: string): Child[] => {
    const nodes = found.filter((place) => place.reason === reason).map((place) => place.node);
    const [first = -1] = nodes;
    const others = nodes.length > 1 && ` and ${nodes.length - 1} more`;
    const where = el("span", "faint", ` ${context.lookup.place(first)}`, others);
    return [el("span", "", context.nodeLink(first), where), reason];
  };
  return found.length > 0 && table([what, ""], reasons, cells, 4);
}

function checks({ checks }: Extension): Child[] {
  return checks.map(({ phase, error, fault }) => {
    if (fault) return el("div", "toned bad", `The ${phase} kernel was dropped: ${fault}.`);
    if (error === null) return el("div", "faint", `The ${phase} kernel has not run yet.`);
    const size = error ? `relative error ${error.toExponential(1)}` : "identical";
    return el("div", "toned good", `The ${phase} kernel matches eager: ${size}.`);
  });
}

function stageLink(context: Context, { stage }: Extension): HTMLElement | false {
  const { stages } = context.report;
  const position = stages.findIndex(({ phase, name }) => phase === "forward" && name === stage);
  const open = () => {
    chooseStage(context, position);
    context.host.show("stages");
  };
  const edits = stages[position]?.edits.length ?? 0;
  return position >= 0 && button("link nowrap", open, edits ? count(edits, "edit") : "Its stage");
}

function card(context: Context, extension: Extension, control: HTMLButtonElement): HTMLElement {
  const { kind, name, matches, near_misses: misses = [], effect, problem } = extension;
  const found = matches && `${matches.length || "no"} match${matches.length === 1 ? "" : "es"}`;
  const label = effect ? "Measure again" : "Measure its effect";
  const heading = el(
    "div",
    "row",
    control,
    found && el("b", "nowrap", found),
    el("span", "grow faint", extension.description),
    stageLink(context, extension),
    context.report.replay_bytes !== null && context.action(label, { action: "weigh", kind, name }),
  );
  const element = el(
    "div",
    "extension",
    heading,
    problem && el("div", "toned bad", problem),
    ...checks(extension),
    effect && changesTable(["Without", "With"], effect.changes),
    places(context, "Matches", matches ?? []),
    places(context, "Near misses", misses),
  );
  return attrs(element, { role: "group", "aria-label": name });
}

export function ownExecutors(context: Context): HTMLElement | false {
  const { executors, extensions = [] } = context.report;
  const cards = extensions.flatMap((extension) => {
    const executor = executors.find(({ name }) => name === extension.name);
    if (extension.kind !== "executor" || !executor) return [];
    return [card(context, extension, executorSwitch(context, executor))];
  });
  return cards.length > 0 && section("Your executors", ...cards);
}

export function transformsView(context: Context): HTMLElement {
  const transforms = transformsOf(context.report);
  const cards = transforms.map((transform) =>
    card(context, transform, transformSwitch(context, transform)),
  );
  const help = "Measuring runs the function with and without one, and switches nothing.";
  return el(
    "div",
    "page",
    section("A transform changes what is computed", ...cards),
    note(cards.length ? help : "This report lists no transforms."),
  );
}
