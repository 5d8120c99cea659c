/** Executor switches and the verdict line, which the viewer and the sidebar share. */
import type { Run } from "../kernel/run";
import { attrs, button, el } from "./dom";
import type { Executor, Fact } from "./schema";

export function enabledNames(executors: Executor[]): string[] {
  return executors.filter((executor) => executor.enabled).map((executor) => executor.name);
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

/** The switches worth a place in a header, in an order that a toggle does not change. */
export function usableSwitches(run: Run, executors: Executor[]): HTMLButtonElement[] {
  return executors
    .filter((executor) => executor.unavailable === null && executor.name !== "torch")
    .toSorted((a, b) => a.name.localeCompare(b.name))
    .map((executor) => executorSwitch(run, executors, executor));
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
