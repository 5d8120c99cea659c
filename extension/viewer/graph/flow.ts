/** What a graph shows before it is folded: operations, and the tensors that pass between them. */
import { append, type Lookup } from "../lookup";
import type { Dataflow, Edit, FlowPhase, Graph, Tensor } from "../schema";

const MOST_INPUTS = 8;
const MOST_RESULTS = 4;
/** For reports that do not say which inputs are weights. */
const WEIGHT_NAME = /(weight|bias|running_mean|running_var|num_batches_tracked)(_\d+)?$/;

export interface Carried extends Tensor {
  /** Equal for all reads of one tensor. */
  key: string;
}

export interface Mark {
  change: "added" | "replaced" | "removed";
  edit: Edit;
}

/** One operation. A view that several kernels repeat is a step of each. */
export interface Step {
  key: string;
  node: number;
  /** The kernels around it, outermost first. */
  kernels: number[];
  /** The operations of the final stages that do its work. */
  work: number[];
  /** What it reads that has no box, such as weights. */
  hidden: Carried[];
  mark?: Mark;
  /** It has no gradient, but the backward pass computes it again for another's. */
  isRecomputed?: boolean;
}

export interface Link {
  from: string;
  to: string;
  tensor: Carried;
  /** The pass took it out. */
  ghost?: boolean;
}

/** An input, or the results. */
export interface Terminal {
  key: string;
  title: string;
  detail: string;
}

/** `steps` come after all that they read. */
export interface Flow {
  kind: "model" | "stage" | "fusion";
  phase: FlowPhase;
  steps: Step[];
  links: Link[];
  terminals: Terminal[];
}

type Source = Omit<Link, "to"> | undefined;

/** The step's node in its stage: itself, or the kernel around it. */
export function outermost(step: Step): number {
  return step.kernels[0] ?? step.node;
}

/** What is called to run the step: the kernel around it, or else itself. */
export function callOf(step: Step): number {
  return step.kernels.at(-1) ?? step.node;
}

export function isView(lookup: Lookup, node: number): boolean {
  return lookup.nodes.get(node)?.kind === "view";
}

/** A CUDA graph only launches the kernels inside it. */
export function isGraphReplay(lookup: Lookup, node: number): boolean {
  return lookup.kernels.get(node)?.executor === "cudagraphs";
}

export function outputTypes(lookup: Lookup, node: number): string[] {
  return (lookup.nodes.get(node)?.type ?? "").split(/, (?![^[]*\])/);
}

/** Lays a graph out flat, with each kernel's operations in its place. */
class Flattener {
  readonly steps: Step[] = [];
  readonly links: Link[] = [];

  constructor(
    private readonly lookup: Lookup,
    private readonly kind: Flow["kind"],
  ) {}

  /** Returns where the graph's results come from. */
  add(graph: Graph, inputs: Source[], kernels: number[]): Source[] {
    const made = new Map<number, Source[]>();
    const sources = (reads: number[], row: number) =>
      reads.map((read, column) =>
        read < 0 ? inputs[-1 - read] : made.get(read)?.[graph.slots?.[row]?.[column] ?? 0],
      );
    graph.nodes.forEach((node, row) => {
      made.set(node, this.node(graph, node, sources(graph.reads[row] ?? [], row), kernels));
    });
    return sources(graph.returns, graph.nodes.length);
  }

  private node(graph: Graph, node: number, operands: Source[], kernels: number[]): Source[] {
    const { lookup, kind } = this;
    const kernel = lookup.kernels.get(node);
    // Without slots, a region's edges can be told apart only if no node has two of them.
    const isExact =
      graph.slots ??
      (kernel?.outputs.length === 1 && kernel.region.inputs.length === operands.length);
    if (kernel?.region.nodes.length && isExact && !kernels.includes(node)) {
      const isSkipped = kind === "fusion" && isGraphReplay(lookup, node);
      return this.add(kernel.region, operands, isSkipped ? kernels : [...kernels, node]);
    }
    // Between kernels a view moves no data, so what it views is what crosses.
    if (kind === "fusion" && kernels.length === 0 && isView(lookup, node)) return operands;

    const key = `n${[...kernels, node].join("_")}`;
    this.steps.push({ key, node, kernels, work: lookup.members(node), hidden: [] });
    for (const operand of operands) if (operand) this.links.push({ ...operand, to: key });
    const { type = "", bytes = [] } = lookup.nodes.get(node) ?? {};
    return (graph.slots ? outputTypes(lookup, node) : [type]).map((each, slot) => ({
      from: key,
      tensor: { key: `${key}.${slot}`, name: "", type: each, bytes: bytes[slot] ?? 0 },
    }));
  }
}

/** A model has hundreds of weights and saved tensors. Only where its data comes in is drawn. */
function shownInputs(graph: Graph, phase: FlowPhase): Set<number> {
  const { inputs } = graph;
  const weights = new Set(graph.weights);
  const data = [...inputs.keys()].filter((at) =>
    graph.weights ? !weights.has(at) : !WEIGHT_NAME.test(inputs[at]?.name ?? ""),
  );
  if (data.length <= MOST_INPUTS) return new Set(data);
  const gradients = data.filter((at) => /^grad(_|$)/.test(inputs[at]?.name ?? ""));
  return new Set((phase === "forward" ? data : gradients).slice(0, MOST_INPUTS));
}

/** `flow` with only some steps and terminals. What those read of the others becomes `hidden`. */
function restricted(flow: Flow, keys: Set<string>): Flow {
  const steps = flow.steps.filter(({ key }) => keys.has(key));
  const byKey = new Map(steps.map((step) => [step.key, step]));
  const links: Link[] = [];
  for (const link of flow.links) {
    if (!keys.has(link.from)) byKey.get(link.to)?.hidden.push(link.tensor);
    else if (keys.has(link.to)) links.push(link);
  }
  const linked = new Set(links.flatMap(({ from, to }) => [from, to]));
  return { ...flow, steps, links, terminals: flow.terminals.filter(({ key }) => linked.has(key)) };
}

/** `keeps` chooses among the graph's own nodes. */
export function graphFlow(
  lookup: Lookup,
  graph: Graph,
  kind: Flow["kind"],
  phase: FlowPhase,
  keeps: (node: number) => boolean = () => true,
): Flow {
  const flattener = new Flattener(lookup, kind);
  const inputs = graph.inputs.map((tensor, at) => ({
    from: `in${at}`,
    tensor: { ...tensor, key: `in${at}` },
  }));
  const results = flattener.add(graph, inputs, []).filter((result) => result !== undefined);
  const { steps, links } = flattener;

  // A forward pass returns what it saves after its results, and a backward pass only gradients.
  const isReturningGradients = kind !== "model" && phase === "backward";
  const most = results.length <= MOST_RESULTS ? MOST_RESULTS : isReturningGradients ? 0 : 1;
  links.push(...results.slice(0, most).map((result) => ({ ...result, to: "result" })));

  const shown = shownInputs(graph, phase);
  const terminals = inputs
    .filter((_, at) => shown.has(at))
    .map(({ tensor }) => ({ key: tensor.key, title: tensor.name, detail: tensor.type }));
  terminals.push({ key: "result", title: "return", detail: "" });
  const kept = [...steps.filter((step) => keeps(outermost(step))), ...terminals];
  return restricted({ kind, phase, steps, links, terminals }, new Set(kept.map(({ key }) => key)));
}

function modelFlow(lookup: Lookup, { phase, graph, work }: Dataflow): Flow {
  const flow = graphFlow(lookup, graph, "model", phase);
  const works = new Map(graph.nodes.map((node, at) => [node, work[at] ?? []]));
  for (const step of flow.steps) step.work = works.get(step.node) ?? [];
  if (phase !== "backward") return flow;
  const linked = new Set(flow.links.flatMap(({ from, to }) => [from, to]));
  for (const step of flow.steps) step.isRecomputed = !linked.has(step.key) && !step.hidden.length;
  return {
    ...flow,
    steps: flow.steps.reverse(),
    links: flow.links.map(({ from, to, tensor }) => ({ from: to, to: from, tensor })),
    terminals: flow.terminals.map((terminal) => ({
      ...terminal,
      title: `gradient of ${terminal.key === "result" ? "the result" : terminal.title}`,
    })),
  };
}

/** Remembers what `make` gives for each report. */
export function perReport<Result>(make: (lookup: Lookup) => Result): (lookup: Lookup) => Result {
  const known = new WeakMap<Lookup, Result>();
  return (lookup) => {
    const result = known.get(lookup) ?? make(lookup);
    known.set(lookup, result);
    return result;
  };
}

export type Flows = Map<FlowPhase, () => Flow>;

function once(make: () => Flow): () => Flow {
  let flow: Flow | undefined;
  return () => (flow ??= make());
}

/** For a whole training step, which is one trace: the phases that each operation works for. */
const stepPhases = perReport((lookup) => {
  const phases = new Map<number, FlowPhase[]>();
  const { dataflow = [] } = lookup.report;
  if (dataflow.length < 2 || lookup.finalPosition("backward") >= 0) return phases;
  for (const { phase, work } of dataflow) {
    for (const id of work.flat()) if (!isView(lookup, id)) append(phases, id, phase);
  }
  return phases;
});

/** A kernel of a whole step may work for several. None for what does not run. */
export function phasesOf(lookup: Lookup, call: number): FlowPhase[] {
  const known = stepPhases(lookup);
  if (known.size === 0) {
    const phase = lookup.finalPhase.get(call);
    return phase === "forward" || phase === "backward" ? [phase] : [];
  }
  const phases = lookup.members(call).flatMap((id) => known.get(id) ?? []);
  return phases.length ? phases : ["forward"];
}

/** What runs in the end: kernels, and the operations left to torch. */
export const fusionFlows = perReport((lookup): Flows => {
  const flows: Flows = new Map();
  const isWholeStep = stepPhases(lookup).size > 0;
  const phases = isWholeStep ? lookup.report.dataflow?.map(({ phase }) => phase) : undefined;
  for (const phase of phases ?? (["forward", "backward"] as const)) {
    const graph = lookup.finalStage(
      phase === "backward" && !isWholeStep ? phase : "forward",
    )?.graph;
    const keeps = (call: number) => !isWholeStep || phasesOf(lookup, call).includes(phase);
    if (graph)
      flows.set(
        phase,
        once(() => graphFlow(lookup, graph, "fusion", phase, keeps)),
      );
  }
  return flows;
});

/** The model's own dataflow. A report that lacks it has only what runs. */
export const modelFlows = perReport((lookup): Flows => {
  const { dataflow = [] } = lookup.report;
  if (dataflow.length === 0) return fusionFlows(lookup);
  return new Map(dataflow.map((each) => [each.phase, once(() => modelFlow(lookup, each))]));
});
