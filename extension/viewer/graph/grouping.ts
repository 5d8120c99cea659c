/** Divides steps into groups that can each be drawn as one box, without making a cycle. */
import { append } from "../lookup";

interface Group<Member> {
  members: Member[];
  /** The position of its first member. */
  start: number;
  /** How many edges into it from other groups are still to come. */
  waiting: number;
}

/**
 * `members` come after their `sources`. The result is a topological order cut into runs, so no
 * path leaves a run and comes back. Members with one key share a run if they can. If they cannot,
 * as with a module that is called before and after another, the key has several runs.
 */
export function acyclicRuns<Member>(
  members: Member[],
  keyOf: (member: Member) => string,
  sourcesOf: (member: Member) => Member[],
): Member[][] {
  const groups = new Map<string, Group<Member>>();
  const homes = new Map<Member, Group<Member>>();
  members.forEach((member, start) => {
    const key = keyOf(member);
    const group = groups.get(key) ?? { members: [], start, waiting: 0 };
    groups.set(key, group);
    homes.set(member, group);
    group.members.push(member);
  });
  if (groups.size === 1) return [members];
  if (groups.size === members.length) return members.map((member) => [member]);

  const readers = new Map<Member, Group<Member>[]>();
  for (const [member, group] of homes) {
    for (const source of sourcesOf(member)) {
      if ((homes.get(source) ?? group) === group) continue;
      group.waiting++;
      append(readers, source, group);
    }
  }

  // Latest first, so that the earliest is popped.
  const ready = [...groups.values()].filter(({ waiting }) => waiting === 0).reverse();
  const release = (group: Group<Member>) => {
    if (--group.waiting > 0) return;
    ready.splice(ready.findLastIndex(({ start }) => start > group.start) + 1, 0, group);
  };

  const placed = new Set<Member>();
  let next = 0;
  /** With no group ready, the earliest members go ahead of the rest of theirs. */
  const earliest = () => {
    const run: Member[] = [];
    for (let member; (member = members[next]) !== undefined; next++) {
      if (placed.has(member)) continue;
      if (homes.get(member) !== homes.get(run[0] ?? member)) break;
      run.push(member);
    }
    return run;
  };

  const runs: Member[][] = [];
  while (placed.size < members.length) {
    const run = ready.pop()?.members.filter((member) => !placed.has(member)) ?? earliest();
    if (run.length) runs.push(run);
    for (const member of run) {
      placed.add(member);
      readers.get(member)?.forEach(release);
    }
  }
  return runs;
}

/** Neighbours for which `together` holds, gathered into runs. */
export function runsOf<Item>(items: Item[], together: (a: Item, b: Item) => boolean): Item[][] {
  const runs: Item[][] = [];
  for (const item of items) {
    const run = runs.at(-1);
    const last = run?.at(-1);
    if (run && last && together(last, item)) run.push(item);
    else runs.push([item]);
  }
  return runs;
}
