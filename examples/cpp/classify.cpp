// Classifies raw frames from standard input, as they come: classify MODEL WIDTH HEIGHT CHANNELS
//
// It goes on through updates of the model and restarts of the daemon. FIELDMODEL_SOCKET names the daemon's socket.
#include <fieldmodel.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

static size_t best_class(const fm_tensor &scores) {
    const size_t count = fm_count(&scores);
    size_t best = 0;
    for (size_t number = 1; number < count; number++) {
        if (fm_number(&scores, number) > fm_number(&scores, best)) best = number;
    }
    return best;
}

static std::string label_of(const fm_description *description, size_t number) {
    const fm_spec *scores = description ? &description->signatures[0].outputs[0] : nullptr;
    return scores && number < scores->label_count ? scores->labels[number] : std::to_string(number);
}

int main(int argc, char **argv) {
    const int width = argc == 5 ? std::atoi(argv[2]) : 0;
    const int height = argc == 5 ? std::atoi(argv[3]) : 0;
    const int channels = argc == 5 ? std::atoi(argv[4]) : 0;
    if (width < 1 || height < 1 || channels < 1) {
        std::fputs("Usage: classify MODEL WIDTH HEIGHT CHANNELS\n", stderr);
        return 2;
    }
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
#endif
    const char *model = argv[1];
    const size_t size = static_cast<size_t>(width) * height * channels;

    fm::Client client(fm_open(nullptr));
    fm::Result result(fm_result_new());
    fm::Description description;
    // The model reads each frame where the camera wrote it. With OpenCV: cv::Mat(height, width, CV_8UC3, pixels).
    void *pixels = fm_buffer_new(client.get(), size);
    if (!pixels) {
        std::fprintf(stderr, "%s\n", fm_last_message(client.get()));
        return 1;
    }
    const fm_tensor frame = fm_pixels(pixels, height, width, channels, 0);
    fm_options options = {};
    options.timeout = 15;

    for (long count = 0; std::fread(pixels, size, 1, stdin) == 1; count++) {
        const fm_status status = fm_predict(client.get(), model, &frame, 1, &options, result.get());
        if (status != FM_OK) {
            std::fprintf(stderr, "frame %ld: %s\n", count, fm_last_message(client.get()));
            if (status == FM_INVALID_INPUT || status == FM_NOT_FOUND) return 1;
            continue;  // The next frame may fare better.
        }
        // A new version may have more labels.
        if (!description || description->version != result->version) {
            fm_options same_version = options;
            same_version.version = result->version;
            description.reset(fm_describe(client.get(), model, &same_version));
        }
        const fm_tensor &scores = result->outputs[0];
        const size_t best = best_class(scores);
        std::printf("frame %ld: %s (%.2f) from version %lld\n", count, label_of(description.get(), best).c_str(),
                    fm_number(&scores, best), static_cast<long long>(result->version));
        std::fflush(stdout);
    }
}
