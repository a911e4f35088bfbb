// Runs a model of rows with onnxruntime-node, and prints the results as JSON.
const ort = require("onnxruntime-node");

async function main([dense, strings]) {
  const session = await ort.InferenceSession.create(dense);
  const rows = (count, seed) =>
    new ort.Tensor("float32", Float32Array.from({ length: count * 8 }, (_, i) => ((i + seed) % 7) - 3), [count, 8]);
  const results = await Promise.all([2, 2, 2, 2, 2, 5, 0].map((count, seed) => session.run({ x: rows(count, seed) })));
  const wrong = new ort.Tensor("int32", new Int32Array(8), [1, 8]);
  const refusal = await session.run({ x: wrong }).catch((error) => error.message);
  await session.release();

  const joiner = await ort.InferenceSession.create(require("fs").readFileSync(strings));
  const { doubled } = await joiner.run({ words: new ort.Tensor("string", ["grüß ", "世界"]) });
  console.log(JSON.stringify({
    inputs: session.inputMetadata,
    results: results.map(({ y, total }) => [y.dims, [...y.data], [...total.data]]),
    namesTheType: refusal.includes("tensor(float)"),
    doubled: doubled.data,
  }));
}

main(process.argv.slice(2));
