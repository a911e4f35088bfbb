// Embeds sentences with transformers.js, from a local folder, and prints the vectors as JSON.
const { env, pipeline } = require("@huggingface/transformers");

async function main([folder, ...sentences]) {
  env.allowRemoteModels = false;
  const embed = await pipeline("feature-extraction", folder, { dtype: "fp32" });
  const vectors = [];
  for (const batch of [sentences, sentences, sentences, sentences.slice(0, 1)])
    vectors.push(...(await embed(batch, { pooling: "mean", normalize: true })).tolist());
  console.log(JSON.stringify(vectors));
}

main(process.argv.slice(2));
