// The exported GP in a browser: everything that the page needs to know about ONNX Runtime.
import * as ort from "./ort.wasm.bundle.min.mjs";

const FILES = { float32: "gp32.onnx", float64: "gp64.onnx" };
const sessions = {};

export const runtime = `onnxruntime-web ${ort.env.versions.web}`;

export async function predict(x, type) {
  const session = await (sessions[type] ??= ort.InferenceSession.create(FILES[type]));
  const { mean, variance } = await session.run({ x: new ort.Tensor(type, x, [x.length, 1]) });
  return { mean: [...mean.data], variance: [...variance.data] };
}
