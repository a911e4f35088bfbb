// Runs YOLOv8 in each way that the C# binding offers, and writes the outputs one after the other.
using System;
using System.IO;
using System.Linq;
using System.Runtime.InteropServices;
using System.Threading.Tasks;
using Microsoft.ML.OnnxRuntime;
using Microsoft.ML.OnnxRuntime.Tensors;

var pixels = MemoryMarshal.Cast<byte, float>(File.ReadAllBytes(args[1])).ToArray();
using var session = new InferenceSession(args[0]);
using var options = new RunOptions();
using var input = OrtValue.CreateTensorValueFromMemory(pixels, new long[] { 1, 3, 320, 320 });
using var file = File.Create(args[2]);
void Save(ReadOnlySpan<float> output) => file.Write(MemoryMarshal.AsBytes(output));

Console.WriteLine(session.ModelMetadata.CustomMetadataMap["task"]);
Console.WriteLine(string.Join(",", session.InputMetadata["images"].SymbolicDimensions));

var tensor = new DenseTensor<float>(pixels, new[] { 1, 3, 320, 320 });
using (var named = session.Run(new[] { NamedOnnxValue.CreateFromTensor("images", tensor) }))
    Save(named.First().AsEnumerable<float>().ToArray());

var inParallel = new float[6][];
Parallel.For(0, inParallel.Length, i => {
    using var outputs = session.Run(options, session.InputNames, new[] { input }, session.OutputNames);
    inParallel[i] = outputs[0].GetTensorDataAsSpan<float>().ToArray();
});
foreach (var output in inParallel) Save(output);

using var binding = session.CreateIoBinding();
binding.BindInput("images", input);
binding.BindOutputToDevice("output0", OrtMemoryInfo.DefaultInstance);
session.RunWithBinding(options, binding);
using var bound = binding.GetOutputValues();
Save(bound[0].GetTensorDataAsSpan<float>());

var shape = bound[0].GetTensorTypeAndShape().Shape;
using var buffer = OrtValue.CreateAllocatedTensorValue(OrtAllocator.DefaultInstance, TensorElementType.Float, shape);
await session.RunAsync(options, session.InputNames, new[] { input }, session.OutputNames, new[] { buffer });
Save(buffer.GetTensorDataAsSpan<float>());

try {
    using var flat = OrtValue.CreateTensorValueFromMemory(pixels, new long[] { pixels.Length });
    session.Run(options, session.InputNames, new[] { flat }, session.OutputNames);
} catch (OnnxRuntimeException error) {
    Console.WriteLine(error.Message.Split(' ')[0]);
}
