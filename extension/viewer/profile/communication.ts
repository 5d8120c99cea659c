/** Collectives, what hides them, and the ranks side by side. */
import { button, el, note, section, table } from "../dom";
import { bytes, count, percent, time } from "../format";
import { breakdown, PARTS, partsIn, segments, swatch } from "../run/parts";
import type { CollectiveRow, Overlap, ProfiledRank } from "../schema";
import { BUSY, GPU_PARTS } from "./colours";
import { microseconds } from "./groups";
import { rankName, showSpan, type Scope } from "./scope";

const OVERLAP = {
  overlapped: { label: "Overlapped", colour: BUSY.compute.colour },
  exposed: { label: "Exposed", colour: BUSY.communication.colour },
};

function optional(seconds: number | null | undefined): string {
  return seconds === null || seconds === undefined ? "" : time(seconds);
}

function ranksTable({ profile, choose }: Scope): HTMLElement {
  const cells = (rank: ProfiledRank) => {
    const [gpu] = rank.gpus;
    const bar = gpu ? segments(GPU_PARTS, gpu.seconds) : segments(PARTS, rank.run.seconds);
    const open = () => choose({ rank: profile.ranks.indexOf(rank), tab: "run", step: null });
    return [
      el(
        "span",
        "nowrap",
        button("link", open, rankName(rank)),
        rank.rank === profile.straggler && el("b", "toned warning", " straggler"),
      ),
      el("div", "stack rank-stack", ...bar),
      optional(rank.run.step?.whole.median),
      optional(gpu?.seconds.compute),
      optional(rank.communication?.seconds),
      optional(rank.communication?.exposed),
      optional(rank.waited),
      optional(rank.held_up),
    ];
  };
  const drawn = profile.ranks.flatMap(({ gpus: [gpu], run }) =>
    gpu ? partsIn(GPU_PARTS, gpu.seconds) : partsIn(PARTS, run.seconds),
  );
  const key = [...new Set(drawn)].map(({ label, colour }) =>
    el("span", "nowrap", swatch(colour), label),
  );
  const figures = [">Step", ">Computing", ">Collectives", ">Exposed", ">Waited", ">Held up"];
  return section(
    "Ranks",
    el("div", profile.straggler === null ? "finding" : "finding warning", profile.message),
    table(["", "Where the time went", ...figures], profile.ranks, cells, 16),
    el("div", "row faint", ...key),
    note(
      "The last rank to reach a collective spends the least time in it. What another spends " +
        "beyond that, it has waited, and the last has held it up.",
    ),
  );
}

function collectives(scope: Scope, overlap: Overlap): HTMLElement {
  const { rank, profile } = scope;
  const cells = ({
    kind,
    bytes: size,
    count: calls,
    seconds,
    overlapped,
    longest,
  }: CollectiveRow) => [
    rank.spans ? button("link", () => showSpan(scope, longest, null), kind) : kind,
    size === null ? "" : bytes(size),
    calls.toLocaleString("en"),
    time(seconds),
    overlapped ? percent(overlapped / seconds) : "0%",
    time(seconds - overlapped),
  ];
  const headings = ["Collective", ">Input", ">Calls", ">Time", ">Overlapped", ">Exposed"];
  const { overlapped, exposed } = overlap;
  const owner = profile.ranks.length > 1 ? `${rankName(rank)}: ` : "";
  return el(
    "div",
    "page",
    section(
      `${owner}${count(overlap.count, "collective")} in ${microseconds(overlap.seconds)}`,
      breakdown(OVERLAP, { overlapped, exposed }),
    ),
    table(headings, overlap.collectives, cells, 20),
    note(
      "A collective is overlapped while computation runs beside it, and else exposed. " +
        "Its time includes the wait for the other ranks.",
    ),
  );
}

export function communicationTab(scope: Scope): HTMLElement {
  const { communication } = scope.rank;
  return el(
    "div",
    "page profile-ranks",
    scope.profile.ranks.length > 1 && ranksTable(scope),
    communication ? collectives(scope, communication) : note("This rank ran no collective."),
  );
}
