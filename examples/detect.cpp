// Finds objects in a picture with a YOLOv8 model. It is written for onnxruntime, and knows nothing
// of lockstep. With onnxruntime's headers and library in $ORT:
//
//     c++ -std=c++17 -O2 detect.cpp -I$ORT/include -L$ORT/lib -lonnxruntime -o detect
//     convert photo.jpg photo.ppm
//     lockstep exec ./detect yolov8n.onnx photo.ppm
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

constexpr int SIDE = 640;
constexpr float LEAST_SCORE = 0.25f, MOST_OVERLAP = 0.45f, GRAY = 114 / 255.0f;

struct Picture {
    int width = 0, height = 0;
    std::vector<unsigned char> rgb;
};

struct Box {
    float left, top, right, bottom, score;
    int label;
};

Picture read_ppm(const char *path) {
    std::ifstream file(path, std::ios::binary);
    Picture picture;
    std::string format;
    int brightest = 0;
    (file >> format >> picture.width >> picture.height >> brightest).ignore();
    if (format != "P6" || brightest != 255 || picture.width < 1 || picture.height < 1)
        throw std::runtime_error("The picture must be a binary PPM of 8 bits, without comments.");
    picture.rgb.resize(size_t(3) * picture.width * picture.height);
    if (!file.read(reinterpret_cast<char *>(picture.rgb.data()), picture.rgb.size()))
        throw std::runtime_error("The picture is cut short.");
    return picture;
}

// The picture in the top left of a gray square, one plane for each color.
std::vector<float> letterbox(const Picture &picture, float scale) {
    std::vector<float> planes(3 * SIDE * SIDE, GRAY);
    for (int y = 0; y < SIDE; y++)
        for (int x = 0; x < SIDE; x++) {
            size_t row = y * scale, column = x * scale;
            if (row >= size_t(picture.height) || column >= size_t(picture.width)) continue;
            for (int color = 0; color < 3; color++)
                planes[(color * SIDE + y) * SIDE + x] =
                    picture.rgb[3 * (row * picture.width + column) + color] / 255.0f;
        }
    return planes;
}

// Each column of the output has a box's center and size, and then a score for each class.
std::vector<Box> candidates(const Ort::Value &output) {
    auto shape = output.GetTensorTypeAndShapeInfo().GetShape();
    const float *data = output.GetTensorData<float>();
    std::vector<Box> boxes;
    for (int64_t column = 0; column < shape[2]; column++) {
        auto at = [&](int row) { return data[row * shape[2] + column]; };
        int best = 4;
        for (int row = 5; row < shape[1]; row++) best = at(row) > at(best) ? row : best;
        if (at(best) >= LEAST_SCORE)
            boxes.push_back({at(0) - at(2) / 2, at(1) - at(3) / 2, at(0) + at(2) / 2,
                             at(1) + at(3) / 2, at(best), best - 4});
    }
    return boxes;
}

float overlap(const Box &a, const Box &b) {
    auto area = [](const Box &box) { return (box.right - box.left) * (box.bottom - box.top); };
    float width = std::max(0.0f, std::min(a.right, b.right) - std::max(a.left, b.left));
    float height = std::max(0.0f, std::min(a.bottom, b.bottom) - std::max(a.top, b.top));
    return width * height / (area(a) + area(b) - width * height);
}

std::vector<Box> suppress_duplicates(std::vector<Box> boxes) {
    std::sort(boxes.begin(), boxes.end(), [](auto &a, auto &b) { return a.score > b.score; });
    std::vector<Box> kept;
    for (const Box &box : boxes) {
        auto hides = [&](const Box &x) {
            return x.label == box.label && overlap(x, box) > MOST_OVERLAP;
        };
        if (std::none_of(kept.begin(), kept.end(), hides)) kept.push_back(box);
    }
    return kept;
}

void detect(const char *model, const Picture &picture) {
    float scale = float(std::max(picture.width, picture.height)) / SIDE;
    std::vector<float> planes = letterbox(picture, scale);

    Ort::Env env;
    Ort::Session session(env, model, Ort::SessionOptions());
    auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    int64_t shape[] = {1, 3, SIDE, SIDE};
    auto input = Ort::Value::CreateTensor(memory, planes.data(), planes.size(), shape, 4);
    const char *input_name = "images", *output_name = "output0";
    auto outputs = session.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, 1);

    std::puts("class score left top right bottom");
    for (const Box &box : suppress_duplicates(candidates(outputs[0])))
        std::printf("%d %.4f %.2f %.2f %.2f %.2f\n", box.label, box.score, box.left * scale,
                    box.top * scale, box.right * scale, box.bottom * scale);
}

int main(int count, char **arguments) {
    try {
        if (count != 3) throw std::runtime_error("Usage: detect MODEL.onnx PICTURE.ppm");
        detect(arguments[1], read_ppm(arguments[2]));
    } catch (const std::exception &error) {
        std::fprintf(stderr, "%s\n", error.what());
        return 1;
    }
}
