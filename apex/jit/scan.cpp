
// Added to the code of each graph for the CPU, so that one call from Python can run the graph many times.

namespace {

// A new handle of one row of a tensor, as in tensor[row : row + 1].
AtenTensorHandle apex_row(AtenTensorHandle tensor, int64_t row) {
  int64_t dimensions, *sizes, *strides;
  aoti_torch_get_dim(tensor, &dimensions);
  aoti_torch_get_sizes(tensor, &sizes);
  aoti_torch_get_strides(tensor, &strides);
  std::vector<int64_t> row_sizes(sizes, sizes + dimensions);
  row_sizes[0] = 1;
  AtenTensorHandle view;
  aoti_torch__reinterpret_tensor(tensor, dimensions, row_sizes.data(), strides, row * strides[0], &view);
  return view;
}

AtenTensorHandle apex_whole(AtenTensorHandle tensor) {
  AtenTensorHandle alias;
  aoti_torch_new_tensor_handle(tensor, &alias);
  return alias;
}

}  // namespace

// Runs the graph once for each of the arguments' `rows`, or once on the whole arguments if `rows` is 1.
// It takes over the arguments' handles, and borrows those of the state. Returns how many runs have succeeded.
extern "C" __attribute__((visibility("default"))) size_t apex_scan(
    AOTInductorModelContainerHandle model,
    size_t rows,
    AtenTensorHandle* arguments, size_t argument_count,
    AtenTensorHandle* state, size_t state_count,
    AtenTensorHandle* outputs, size_t output_count) {
  std::vector<AtenTensorHandle> inputs;  // Each run takes these over.
  size_t row = 0;
  for (; row < rows; ++row, outputs += output_count) {
    inputs.clear();
    for (size_t index = 0; index < argument_count; ++index) {
      inputs.push_back(rows == 1 ? apex_whole(arguments[index]) : apex_row(arguments[index], row));
    }
    for (size_t index = 0; index < state_count; ++index) {
      inputs.push_back(apex_whole(state[index]));
    }
    if (AOTInductorModelContainerRunSingleThreaded(
            model, inputs.data(), inputs.size(), outputs, output_count, nullptr, nullptr)) {
      break;
    }
  }
  for (size_t index = 0; index < argument_count; ++index) {
    aoti_torch_delete_tensor_object(arguments[index]);
  }
  return row;
}
