// The Python model's numbers, and the comparison with them.
import assert from "node:assert";
import { readFileSync } from "node:fs";

const TOLERANCE = { float32: 1e-4, float64: 1e-10 };

export function readExpected(folder) {
  const rows = readFileSync(`${folder}/expected.txt`, "utf8").trim().split("\n");
  const column = (i) => rows.map((row) => Number(row.split(" ")[i]));
  return { x: column(0), mean: column(1), variance: column(2) };
}

export function compare(label, type, found, expected) {
  const errors = ["mean", "variance"].flatMap((name) => expected[name].map((value, i) => found[name][i] - value));
  const error = Math.max(...errors.map(Math.abs));
  console.log(`${label}: the largest error at ${expected.x.length} points is ${error.toExponential(1)}`);
  assert(error < TOLERANCE[type], `That is more than ${TOLERANCE[type]}.`);
}
