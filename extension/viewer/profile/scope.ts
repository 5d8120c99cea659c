/** What every part of a profile's screen is given, and what the user has chosen on it. */
import type { Context } from "../context";
import type { Grouping, Interval, Profile, ProfiledRank } from "../schema";

export type Tab = "run" | "timeline" | "time" | "ranks";
export type GroupedBy = Grouping["by"];

/** Nanoseconds on the clock that all ranks share. */
export type Range = [from: number, to: number];

/** Positions in the profile's ranks, and in that rank's spans. */
export interface SpanId {
  rank: number;
  span: number;
}

/** The spans to highlight: those of one group, or those with a text in a name. */
export interface Filter {
  by: GroupedBy | "text";
  name: string;
}

/** It goes into an exported page. */
export interface ProfileChoices {
  tab: Tab;
  rank: number;
  step: number | null;
  by: GroupedBy;
  range: Range | null;
  selected: SpanId | null;
  filter: Filter | null;
  unfolded: string[];
  arrows: boolean;
}

export interface Scope {
  context: Context;
  profile: Profile;
  /** The one that every tab but the timeline describes. */
  rank: ProfiledRank;
  choices: ProfileChoices;
  /** Changes the choices, and draws the screen again. */
  choose: (changes: Partial<ProfileChoices>) => void;
}

export function rankName({ rank, file }: ProfiledRank): string {
  return rank === null ? file : `Rank ${rank}`;
}

export function rangeOf({ offset }: ProfiledRank, { start, seconds }: Interval): Range {
  return [(offset + start) * 1e9, (offset + start + seconds) * 1e9];
}

/** With `margin` times its length on each side. */
export function widened([from, to]: Range, margin: number): Range {
  const extra = Math.max(to - from, 1000) * margin;
  return [from - extra, to + extra];
}

export function showWindow({ rank, choose }: Scope, window: Interval, margin = 0.5): void {
  // A few launches on each side give a short gap its context.
  const range = widened(rangeOf(rank, window), Math.max(margin, 1e-4 / (window.seconds || 1)));
  choose({ tab: "timeline", range, selected: null, filter: null });
}

/** Without a range, the timeline opens around the selection. */
export function showSpan({ choices, choose }: Scope, span: number, filter: Filter | null): void {
  choose({ tab: "timeline", range: null, selected: { rank: choices.rank, span }, filter });
}
