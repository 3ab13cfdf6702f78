"""The operators that are written out in plainer ones. To add one, add an example to tests/operators/examples.py.

A lowering takes the old operation, for its attributes, and the new inputs. It returns the new outputs, or None to keep
the operator.
"""

from collections.abc import Callable
from typing import Any

from agent.builder.operators.lowering import cells, lists, suppression

LOWERINGS: dict[str, Callable[..., Any]] = {
    "TensorListReserve": lists.reserve,
    "TensorListFromTensor": lists.from_tensor,
    "TensorListGetItem": lists.get_item,
    "TensorListSetItem": lists.set_item,
    "TensorListGather": lists.gather,
    "TensorListStack": lists.stack,
    "TensorListLength": lists.length,
    "TensorArrayV3": lists.new_array,
    "TensorArrayReadV3": lists.read_array,
    "TensorArrayGatherV3": lists.read_array,
    "TensorArrayWriteV3": lists.write_array,
    "TensorArrayScatterV3": lists.scatter_array,
    "TensorArraySizeV3": lists.array_size,
    "LSTMBlockCell": cells.lstm_step,
    "BlockLSTM": cells.lstm,
    "BlockLSTMV2": cells.lstm,
    "GRUBlockCell": cells.gru_step,
    "NonMaxSuppression": suppression.first_version,
    "NonMaxSuppressionV5": suppression.soft,
    "CombinedNonMaxSuppression": suppression.combined,
}
