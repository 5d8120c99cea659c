/** What a pass changed, by the identity of nodes, since each stage numbers its values anew. */
import type { Lookup } from "../lookup";
import type { Edit, Graph, Stage } from "../schema";
import { graphFlow, outermost, type Flow, type Mark } from "./flow";

/** A stage that holds gradients beside the forward pass is shown one half at a time. */
export type Half = "forward" | "gradients";

/** The gradient nodes of a joint trace, and all that reads them. Empty for any other trace. */
function gradientNodes(lookup: Lookup, stage: Stage | undefined): Set<number> {
  const found = new Set<number>();
  const { graph, phase } = stage ?? {};
  if (!graph || phase !== "forward") return found;
  const captured = lookup.report.stages.find((each) => each.graph)?.graph;
  const takesCotangents = graph.inputs.length > (captured?.inputs.length ?? Infinity);
  if (!takesCotangents && lookup.finalPosition("backward") >= 0) return found;
  const isGradient = (id: number) => lookup.members(id).every((n) => lookup.nodes.get(n)?.forward);
  graph.nodes.forEach((id, at) => {
    if (isGradient(id) || graph.reads[at]?.some((read) => found.has(read))) found.add(id);
  });
  return found;
}

export class Changes {
  /** The stages that hold the text of this one, and of the one before it. */
  readonly after: Stage | undefined;
  readonly before: Stage | undefined;
  /** For the nodes that came and those that went. One that was replaced is marked "removed". */
  readonly marks = new Map<number, Mark>();
  private readonly gradients: Set<number>;
  private readonly edits: Edit[];

  constructor(
    private readonly lookup: Lookup,
    position: number,
  ) {
    const { stages } = lookup.report;
    const stage = stages[position];
    this.after = lookup.content(position);
    const hasPrevious = this.after === stage && stages[position - 1]?.phase === stage?.phase;
    this.before = hasPrevious ? lookup.content(position - 1) : undefined;

    const present = new Set(this.after?.graph?.nodes);
    const earlier = new Set(this.before?.graph?.nodes);
    const late = [...gradientNodes(lookup, this.before)].filter((id) => !present.has(id));
    this.gradients = new Set([...gradientNodes(lookup, this.after), ...late]);

    for (const edit of stage?.edits ?? []) {
      const change = edit.removed.length ? "replaced" : "added";
      for (const id of edit.added) if (present.has(id)) this.marks.set(id, { change, edit });
      for (const id of edit.removed) {
        if (earlier.has(id) && !present.has(id)) this.marks.set(id, { change: "removed", edit });
      }
    }
    this.edits = stage?.edits ?? [];
  }

  get isJoint(): boolean {
    return this.gradients.size > 0;
  }

  isIn(half: Half, node: number): boolean {
    return this.gradients.has(node) === (half === "gradients");
  }

  editsIn(half: Half): Edit[] {
    return this.edits.filter(({ removed, added }) =>
      [...added, ...removed].some((id) => this.marks.has(id) && this.isIn(half, id)),
    );
  }

  private flowOf(graph: Graph, half: Half): Flow {
    const phase = half === "gradients" || this.after?.phase === "backward" ? "backward" : "forward";
    return graphFlow(this.lookup, graph, "stage", phase, (node) => this.isIn(half, node));
  }

  /** The stage's graph, with what the pass removed outright still in it. */
  flow(half: Half): Flow | undefined {
    if (!this.after?.graph) return undefined;
    const flow = this.flowOf(this.after.graph, half);
    const isDropped = ({ change, edit }: Mark) => change === "removed" && edit.added.length === 0;
    if (this.before?.graph && [...this.marks.values()].some(isDropped)) {
      addGhosts(flow, this.flowOf(this.before.graph, half), (node) => {
        const mark = this.marks.get(node);
        return mark !== undefined && isDropped(mark);
      });
    }
    for (const step of flow.steps) step.mark = this.marks.get(outermost(step));
    return flow;
  }
}

/** Puts each dropped step where it stood, with those of its edges that still point forwards. */
function addGhosts(flow: Flow, previous: Flow, isDropped: (node: number) => boolean): void {
  const ranks = new Map(flow.steps.map(({ key }, rank) => [key, rank]));
  const sources = new Map<string, string[]>();
  for (const { from, to } of previous.links) sources.set(to, [...(sources.get(to) ?? []), from]);

  const ghosts = new Set<string>();
  let rank = -1;
  for (const step of previous.steps) {
    rank = ranks.get(step.key) ?? rank;
    if (!isDropped(outermost(step))) continue;
    const read = (sources.get(step.key) ?? []).map((key) => ranks.get(key) ?? -1);
    ranks.set(step.key, Math.floor(Math.max(rank, ...read)) + 0.5);
    ghosts.add(step.key);
    flow.steps.push({ ...step, work: [] });
  }
  flow.steps.sort((a, b) => (ranks.get(a.key) ?? 0) - (ranks.get(b.key) ?? 0));

  const order = new Map(flow.steps.map(({ key }, at) => [key, at]));
  for (const { key } of flow.terminals) order.set(key, key === "result" ? Infinity : -1);
  for (const link of previous.links) {
    const pointsForwards = (order.get(link.from) ?? NaN) < (order.get(link.to) ?? NaN);
    if (pointsForwards && (ghosts.has(link.from) || ghosts.has(link.to))) {
      flow.links.push({ ...link, ghost: true });
    }
  }
}
