// A plane is a flat copy of a box of pixels with zeros between its rows. In it, each tap is one fixed shift,
// and needs no bounds check. The planar and the sparse kernel work on planes.
//
//   inputs, with gaps of zeros (.)    . . . . . x x x x . x x x x . x x x x . . . . .
//   outputs                                     o o o o - o o o o - o o o o
//                                     | before  |         length          |  after  |
#pragma once

#include <algorithm>

#include "boxes.h"
#include "problem.h"

namespace fsconv {

// Where a box of outputs, and a box of inputs, lie in their planes. Everything is counted in pixels, from
// the first output on. The outputs are given by the positions at which an offset of zero would read.
struct PaddedPlane {
  Box outputs, inputs;
  Index stride[4];              // of batch, depth, height and width
  Index length = 1;             // from the first output to the last
  Index before = 0, after = 0;  // how far the taps reach beyond those
  Index first_input = 0, last_input = 0;

  PaddedPlane(const Box& outputs, const Box& inputs, const ReceptiveField& field)
      : outputs(outputs), inputs(inputs) {
    Index next_stride = 1;
    for (int i = 3; i >= 0; --i) {
      const Index back = i == 0 ? 0 : field.back(i - 1);
      const Index ahead = i == 0 ? 0 : field.ahead(i - 1);
      const Index size = outputs[i].size();
      const Index inputs_begin = inputs[i].begin - outputs[i].begin;
      const Index inputs_end = inputs[i].end - outputs[i].begin;
      stride[i] = next_stride;
      length += (size - 1) * stride[i];
      before += back * stride[i];
      after += ahead * stride[i];
      first_input += inputs_begin * stride[i];
      last_input += (inputs_end - 1) * stride[i];
      // One gap pads both the row before it and the row after it. So a row is long enough if taps that reach
      // back miss the inputs of the row before, and taps that reach ahead miss those of the row after.
      next_stride *= std::max({size, inputs_end + back, size + ahead - inputs_begin});
    }
  }

  // The distance between two pixels that lie `offset` apart along the spatial axes.
  Index shift(const Triple& offset) const {
    return offset[0] * stride[1] + offset[1] * stride[2] + offset[2] * stride[3];
  }

  // Floats at `data` with the sizes of `like`, and these strides between its pixels and its channels.
  View view(float* data, const View& like, Index pixel_stride, Index channel_stride) const {
    const Index group_stride = like.size[kChannel] * channel_stride;
    Extents strides{0, group_stride, channel_stride};
    for (int i = 0; i < 4; ++i) strides[kBoxAxes[i]] = stride[i] * pixel_stride;
    return {data, Dtype::f32, like.size, strides};
  }
};

}  // namespace fsconv
