import type { Spread } from "./schema";

function threeDigits(value: number): string {
  return value >= 100 ? value.toFixed(0) : value.toFixed(value >= 10 ? 1 : 2);
}

/** The unit in which `seconds` reads best, and how many of it make a second. */
export function timeUnit(seconds: number): [string, number] {
  return seconds >= 1 ? ["s", 1] : seconds >= 1e-3 ? ["ms", 1e3] : ["µs", 1e6];
}

export function time(seconds: number): string {
  const [unit, scale] = timeUnit(seconds);
  return `${Number(threeDigits(seconds * scale))} ${unit}`;
}

export function spread({ median, low, high }: Spread): string {
  return `${time(median)} (${time(low)} to ${time(high)})`;
}

export function byteUnit(count: number): [string, number] {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return [["B", "kB", "MB", "GB", "TB"][power] ?? "B", 1000 ** -power];
}

export function bytes(count: number): string {
  const [unit, scale] = byteUnit(count);
  return `${unit === "B" ? count.toFixed(0) : threeDigits(count * scale)} ${unit}`;
}

export function percent(fraction: number): string {
  if (fraction < 0.001) return "<0.1%";
  return `${(fraction * 100).toFixed(fraction < 0.1 ? 1 : 0)}%`;
}

export function count(amount: number, noun: string): string {
  return `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
}

export function shorten(text: string, length: number): string {
  const characters = Array.from(text);
  return characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : text;
}

/** For module paths, whose end says most. */
export function shortenStart(text: string, length: number): string {
  const characters = Array.from(text);
  if (characters.length <= length) return text;
  const end = characters.slice(-length).join("");
  return `…${end.slice(end.indexOf(".") + 1)}`;
}

export function sum(values: number[]): number {
  return values.reduce((total, value) => total + value, 0);
}

/** The time of day, with the date unless that is today. */
export function clock(unixTime: number): string {
  const moment = new Date(unixTime * 1000);
  const isToday = moment.toDateString() === new Date().toDateString();
  const dateStyle = isToday ? undefined : "medium";
  return moment.toLocaleString(undefined, { dateStyle, timeStyle: "medium" });
}

export function runName({ execution_count: number }: { execution_count?: number | null }): string {
  return number ? `Run [${number}]` : "Run";
}
