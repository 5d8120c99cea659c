/** Switches and the verdict line, which the viewer and the sidebar share. */
import type { Entry, Switch } from "../kernel/entry";
import { attrs, button, el } from "./dom";
import type { Executor, Extension, Fact, Report, Transform } from "./schema";

/** A view's context, or a card of the sidebar. */
export interface Owner {
  entry: Entry;
  onStatus(listener: () => void): void;
}

export function enabledNames(switches: Transform[]): string[] {
  return switches.filter(({ enabled }) => enabled).map(({ name }) => name);
}

/** It shows what was last asked for, and is busy until that is in effect. */
function toggle(owner: Owner, kind: Switch["kind"], item: Transform, locked: string | null) {
  const { entry } = owner;
  const { name } = item;
  const pending = () => entry.pending.findLast((each) => each.kind === kind && each.name === name);
  const isOn = () => {
    // A summary arrives before its report is unpacked.
    const known = kind === "executor" ? entry.summary.executors : entry.summary.transforms;
    return pending()?.on ?? (known?.find((each) => each.name === name) ?? item).enabled;
  };
  const flip = () => entry.command({ action: "switch", kind, name, on: !isOn() });
  const control = button(`switch ${kind}`, flip, el("span", "track"), name);
  owner.onStatus(() => {
    control.disabled = (locked ?? entry.obstacle) !== null;
    attrs(control, {
      "aria-checked": locked === null ? isOn() : item.enabled,
      "aria-busy": pending() !== undefined,
      title: locked ?? entry.obstacle ?? (pending() ? "Not yet in effect" : item.description),
    });
  });
  return attrs(control, {
    role: "switch",
    [`data-${kind}`]: name,
    "data-focus": `${kind} ${name}`,
  });
}

export function executorSwitch(owner: Owner, executor: Executor): HTMLButtonElement {
  const { name, unavailable, description } = executor;
  if (unavailable === null) {
    return toggle(owner, "executor", executor, name === "torch" ? description : null);
  }
  return toggle(owner, "executor", { ...executor, enabled: false }, `Unavailable: ${unavailable}`);
}

export function transformsOf({ extensions = [] }: Report): Extension[] {
  return extensions.filter(({ kind }) => kind === "transform");
}

export function transformSwitch(owner: Owner, transform: Transform): HTMLButtonElement {
  const description = `A transform. ${transform.description}`;
  return toggle(owner, "transform", { ...transform, description }, null);
}

/** The switches worth a place in a header, in an order that a toggle does not change. */
export function headerSwitches(owner: Owner, executors: Executor[], transforms: Transform[]) {
  const shown = executors
    .filter(({ name, unavailable, requested }) => name !== "torch" && (!unavailable || requested))
    // Attention's back ends are alternatives, among which tuning chooses.
    .filter(({ name, enabled }) => enabled || !name.startsWith("sdpa_"))
    .toSorted((a, b) => a.name.localeCompare(b.name));
  return [
    ...shown.map((executor) => {
      const control = executorSwitch(owner, executor);
      if (!executor.unavailable) return control;
      return el("span", "unavailable", control, el("span", "toned warning", "unavailable"));
    }),
    ...transforms.map((transform) => transformSwitch(owner, transform)),
  ];
}

export function verdictLine(facts: Fact[], follow: (fact: Fact) => void): HTMLElement {
  const parts = facts.map((fact) => {
    const part = button(
      "fact",
      () => follow(fact),
      el("span", "label", fact.label),
      el("span", `value toned ${fact.tone}`, fact.value),
      el("span", "detail", fact.detail),
    );
    return attrs(part, { title: fact.detail });
  });
  return el("div", "verdict", ...parts);
}
