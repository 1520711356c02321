// Run the exported GP with onnxruntime-node, and compare with the Python model.
import ort from "onnxruntime-node";
import { compare, readExpected } from "./compare.js";

const folder = process.argv[2];
const expected = readExpected(folder);

for (const [name, type] of [["gp32.onnx", "float32"], ["gp64.onnx", "float64"]]) {
  const session = await ort.InferenceSession.create(`${folder}/${name}`);
  const { mean, variance } = await session.run({ x: new ort.Tensor(type, expected.x, [expected.x.length, 1]) });

  const label = `onnxruntime-node ${ort.env.versions.node}, ${name}`;
  compare(label, type, { mean: mean.data, variance: variance.data }, expected);
}
