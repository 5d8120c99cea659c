/** The times of modules, lines and operations, as `report/profile/charging.py` charged them. */
import { sum, time } from "./format";
import type { Lookup } from "./lookup";
import type { ByPhase, NodeTime, Origin, Phase, Share, Target, TimePart } from "./schema";

/** `estimated` is the part of `seconds` that comes from dividing a kernel. */
export interface Cost {
  seconds: number;
  estimated: number;
}

export const NO_COST: Cost = { seconds: 0, estimated: 0 };
export const ESTIMATE_NOTE = "≈ marks an estimate: a part of a kernel that was timed as a whole.";

export function total(costs: Cost[]): Cost {
  return {
    seconds: sum(costs.map((cost) => cost.seconds)),
    estimated: sum(costs.map((cost) => cost.estimated)),
  };
}

export function estimateMark({ estimated }: Cost): string {
  return estimated > 0 ? "≈" : "";
}

export function costText(cost: Cost): string {
  return estimateMark(cost) + time(cost.seconds);
}

export function costHint({ seconds, estimated }: Cost): string {
  if (estimated === 0) return "Measured.";
  const amount = time(estimated) === time(seconds) ? "This" : `${time(estimated)} of this`;
  return `${amount} is an estimated part of kernels that do other work too.`;
}

/** In a whole training step, one trace holds all three phases. */
export const PHASES = ["forward", "backward", "optimizer"] as const;
export type TimePhase = (typeof PHASES)[number];

export function phaseOf(row: NodeTime, part?: TimePart): TimePhase {
  return part?.phase ?? (row.phase === "backward" ? "backward" : "forward");
}

/** The one that takes most of a node's time. */
export function mainPhase(row: NodeTime): TimePhase {
  return phaseOf(
    row,
    row.parts?.reduce((a, b) => (b.share > a.share ? b : a)),
  );
}

/** An older report does not say which part is an estimate, so all of it counts as one. */
export function costOf(share: Share | undefined, phase?: Phase | TimePhase): Cost {
  if (!share) return NO_COST;
  const chosen = PHASES.filter((each) => each === (phase ?? each));
  const of = (times: ByPhase) => sum(chosen.map((each) => times[each] ?? 0));
  return { seconds: of(share), estimated: of(share.estimated ?? share) };
}

function byIndex(shares: Share[] = []): Map<number | null, Share> {
  return new Map(shares.map((share) => [share.index, share]));
}

export class Costs {
  /** Without submodules, and without the functions that a line calls. */
  readonly ownModules: Map<number | null, Share>;
  readonly ownLines: Map<number | null, Share>;
  /** With them. An older report lacks that for lines. */
  readonly modules: Map<number | null, Share>;
  readonly lines: Map<number | null, Share>;
  private readonly holders = new Map<number, Set<NodeTime>>();
  /** For each of the model's operations, the final ones that compute it, and its gradient. */
  private readonly work = new Map<number, number[]>();
  private readonly gradientWork = new Map<number, number[]>();
  private readonly tallies = new Map<string, Map<number, Cost>>();

  constructor(private readonly lookup: Lookup) {
    const { timings, dataflow = [] } = lookup.report;
    for (const { phase, graph, work } of dataflow) {
      const known = phase === "backward" ? this.gradientWork : this.work;
      graph.nodes.forEach((id, at) => known.set(id, work[at] ?? []));
    }
    this.ownModules = byIndex(timings?.modules);
    this.ownLines = byIndex(timings?.lines);
    this.modules = byIndex(timings?.inclusive_modules ?? this.withSubmodules());
    this.lines = byIndex(timings?.inclusive_lines ?? timings?.lines);
    for (const row of timings?.nodes ?? []) {
      for (const { operation } of row.parts ?? []) {
        this.holders.set(operation, (this.holders.get(operation) ?? new Set<NodeTime>()).add(row));
      }
    }
  }

  /** For an older report, which has only each module's own time. */
  private withSubmodules(): Share[] {
    const shares = new Map<number, Share>();
    for (const own of this.ownModules.values()) {
      for (const index of this.lookup.moduleChain(own.index)) {
        const { forward = 0, backward = 0, eager = 0 } = shares.get(index) ?? {};
        shares.set(index, {
          index,
          forward: forward + own.forward,
          backward: backward + own.backward,
          eager: eager + (own.eager ?? 0),
        });
      }
    }
    return [...shares.values()];
  }

  /** With its submodules. Without a phase, forward and backward. */
  ofModule(index: number, phase?: Phase | TimePhase): Cost {
    return costOf(this.modules.get(index), phase);
  }

  /** With the functions that it calls. */
  ofLine(index: number, phase?: Phase | TimePhase): Cost {
    return costOf(this.lines.get(index), phase);
  }

  /** Of a node of any stage, a kernel, or an operation inside one. Gradients are not included. */
  ofNode(id: number): Cost {
    const timed = this.lookup.times.get(id);
    return timed
      ? { seconds: timed.seconds, estimated: 0 }
      : this.ofNodes(this.work.get(id) ?? [id]);
  }

  /** Of the gradient of one of the model's operations. */
  ofGradient(id: number): Cost {
    return this.ofNodes(this.gradientWork.get(id) ?? []);
  }

  /** The module to which a selection narrows the times of lines, if the report allows that. */
  scopeOf({ node, line, module }: Target): number | undefined {
    return node === undefined && line === undefined && this.holders.size ? module : undefined;
  }

  /** Each line's time with what it calls: in all, or only for the operations of `scope`. */
  byLine(scope?: number): Map<number, Cost> {
    if (scope !== undefined) return this.tally("line", scope, ({ stack }) => stack);
    return new Map([...this.lines].map(([line, share]) => [line ?? -1, costOf(share)]));
  }

  /** The same without what it calls. */
  byOwnLine(scope?: number): Map<number, Cost> {
    if (scope !== undefined) return this.tally("own line", scope, ({ stack }) => stack.slice(-1));
    return new Map([...this.ownLines].map(([line, share]) => [line ?? -1, costOf(share)]));
  }

  /** Each function's time with what it calls. */
  bySource(scope?: number): Map<number, Cost> {
    const { lines } = this.lookup.report;
    return this.tally("source", scope, ({ stack }) =>
      stack.flatMap((at) => lines[at]?.source ?? []),
    );
  }

  private tally(name: string, scope: number | undefined, keysOf: (origin: Origin) => number[]) {
    const { lookup, tallies } = this;
    const known = tallies.get(`${name} ${scope}`);
    if (known) return known;
    const keys = lookup.report.origins.map((origin) => {
      const counts = scope === undefined || lookup.moduleChain(origin.module).includes(scope);
      return counts ? new Set(keysOf(origin)) : undefined;
    });
    const costs = new Map<number, Cost>();
    for (const row of lookup.times.values()) {
      if (!row.parts?.some(({ origin }) => keys[origin])) continue;
      for (const key of new Set(row.parts.flatMap(({ origin }) => [...(keys[origin] ?? [])]))) {
        const cost = costOfParts(row, ({ origin }) => keys[origin]?.has(key) ?? false);
        costs.set(key, total([costs.get(key) ?? NO_COST, cost]));
      }
    }
    tallies.set(`${name} ${scope}`, costs);
    return costs;
  }

  /** A kernel that lies wholly among them counts as measured. */
  ofNodes(ids: Iterable<number>): Cost {
    const { lookup } = this;
    const chosen = new Set<number>();
    for (const id of ids) {
      chosen.add(id);
      if (this.holders.has(id) || lookup.times.has(id)) continue;
      for (const later of lookup.descendants(id)) chosen.add(later);
    }
    const rows = new Set(
      [...chosen].flatMap((id) => lookup.times.get(id) ?? [...(this.holders.get(id) ?? [])]),
    );
    return total(
      [...rows].map((row) =>
        chosen.has(row.node)
          ? { seconds: row.seconds, estimated: 0 }
          : costOfParts(row, ({ operation }) => chosen.has(operation)),
      ),
    );
  }
}

/** Of some parts of one timed node. */
export function costOfParts(row: NodeTime, isChosen: (part: TimePart) => boolean): Cost {
  const { seconds, parts = [] } = row;
  const some = parts.filter(isChosen);
  if (some.length === parts.length) return some.length ? { seconds, estimated: 0 } : NO_COST;
  const estimated = seconds * sum(some.map(({ share }) => share));
  return { seconds: estimated, estimated };
}
