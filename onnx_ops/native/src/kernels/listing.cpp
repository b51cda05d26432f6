// Every family of kernels.
#include "../call.h"

namespace onnx_ops::INSTRUCTIONS {

using Family = void(Catalogue&);
Family list_beam_search, list_ctc, list_gru_unit, list_sequences, list_softmax;
Family list_activations, list_adam, list_attention, list_conv_weight, list_depthwise,
    list_log_softmax_rule, list_max_pool, list_normalisation, list_packed_product, list_recurrent;

void list_kernels(Catalogue& operators, Catalogue& fused) {
  for (Family* list : {list_beam_search, list_ctc, list_gru_unit, list_sequences, list_softmax}) {
    list(operators);
  }
  for (Family* list : {list_activations, list_adam, list_attention, list_conv_weight,
                       list_depthwise, list_log_softmax_rule, list_max_pool, list_normalisation,
                       list_packed_product, list_recurrent}) {
    list(fused);
  }
}

}  // namespace onnx_ops::INSTRUCTIONS
