// Run the exported GP with libtorch, and compare with the Python model.
#include <torch/script.h>
#include <torch/version.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

int main(int argc, char** argv) {
  const std::string folder = argc > 1 ? argv[1] : ".";
  torch::jit::Module gp = torch::jit::load(folder + "/gp64.pt");

  std::ifstream file(folder + "/expected.txt");
  const std::vector<double> numbers{std::istream_iterator<double>(file), {}};
  const at::Tensor table = at::tensor(numbers).view({-1, 3});  // x, mean, variance

  c10::InferenceMode no_gradients;
  const auto outputs = gp.forward({table.narrow(1, 0, 1)}).toTuple();
  const at::Tensor mean = outputs->elements()[0].toTensor();
  const at::Tensor variance = outputs->elements()[1].toTensor();

  const double error = (at::stack({mean, variance}, 1) - table.narrow(1, 1, 2)).abs().max().item<double>();
  std::printf("libtorch %s, gp64.pt: the largest error at %zu points is %.1e\n", TORCH_VERSION,
              numbers.size() / 3, error);
  return error < 1e-10 ? 0 : 1;
}
