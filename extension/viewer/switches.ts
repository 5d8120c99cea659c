/** Switches and the verdict line, which the viewer and the sidebar share. */
import type { Run } from "../kernel/run";
import { attrs, button, el } from "./dom";
import type { Executor, Extension, Fact, Report, Transform } from "./schema";

export function enabledNames(switches: Transform[]): string[] {
  return switches.filter(({ enabled }) => enabled).map(({ name }) => name);
}

/** Where each executor was when it was switched off, so that it goes back there. */
const places = new WeakMap<Run, Map<string, number>>();

function toggled(run: Run, executors: Executor[], name: string): string[] {
  const names = enabledNames(executors);
  const known = places.get(run) ?? new Map<string, number>();
  places.set(run, known);
  if (!names.includes(name)) {
    return names.toSpliced(Math.min(known.get(name) ?? 0, names.length - 1), 0, name);
  }
  known.set(name, names.indexOf(name));
  return names.filter((other) => other !== name);
}

export function executorSwitch(run: Run, executors: Executor[], executor: Executor) {
  const { name, enabled, unavailable, description } = executor;
  const toggle = () =>
    run.command({ action: "set_executors", names: toggled(run, executors, name) });
  const control = button("switch", toggle, el("span", "track"), name);
  control.disabled = unavailable !== null || name === "torch";
  return attrs(control, {
    role: "switch",
    "data-executor": name,
    "aria-checked": enabled && unavailable === null,
    title: unavailable ?? description,
  });
}

export function transformsOf({ extensions = [] }: Report): Extension[] {
  return extensions.filter(({ kind }) => kind === "transform");
}

export function transformSwitch(run: Run, transforms: Transform[], transform: Transform) {
  const { name, enabled, description } = transform;
  const others = enabledNames(transforms).filter((other) => other !== name);
  const names = enabled ? others : [...others, name];
  const toggle = () => run.command({ action: "set_transforms", names });
  return attrs(button("switch transform", toggle, el("span", "track"), name), {
    role: "switch",
    "data-transform": name,
    "aria-checked": enabled,
    title: `A transform. ${description}`,
  });
}

/** The switches worth a place in a header, in an order that a toggle does not change. */
export function usableSwitches(run: Run, executors: Executor[], transforms: Transform[]) {
  const usable = executors
    .filter((executor) => executor.unavailable === null && executor.name !== "torch")
    .toSorted((a, b) => a.name.localeCompare(b.name));
  return [
    ...usable.map((executor) => executorSwitch(run, executors, executor)),
    ...transforms.map((transform) => transformSwitch(run, transforms, transform)),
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
