"""The list of kernel families."""

from nncc.compiler.kernels import custom
from nncc.compiler.kernels.attention import family as attention
from nncc.compiler.kernels.blockwise import family as blockwise
from nncc.compiler.kernels.chain import family as chain
from nncc.compiler.kernels.common.candidate import Family
from nncc.compiler.kernels.conv import family as conv
from nncc.compiler.kernels.depthwise import family as depthwise
from nncc.compiler.kernels.gemm import family as gemm
from nncc.compiler.kernels.gemv import family as gemv
from nncc.compiler.kernels.megakernel import family as megakernel
from nncc.compiler.kernels.pool import family as pool
from nncc.compiler.kernels.reduce import family as reduce
from nncc.compiler.kernels.reduce import segments
from nncc.compiler.kernels.rnn import family as rnn
from nncc.compiler.kernels.stack import family as stack
from nncc.compiler.kernels.wgrad import family as wgrad
from nncc.compiler.kernels.winograd import family as winograd

FAMILIES = (
    Family(attention.candidates, attention.layout_preferences),
    Family(blockwise.candidates, blockwise.layout_preferences),
    Family(wgrad.candidates, wgrad.layout_preferences),
    Family(gemm.candidates, gemm.layout_preferences),
    Family(gemv.candidates),
    Family(conv.candidates),
    Family(winograd.candidates),
    Family(chain.candidates),
    Family(depthwise.candidates),
    Family(pool.candidates),
    Family(reduce.candidates, segments.layout_preferences),
    Family(stack.candidates),
    Family(rnn.candidates),
    Family(megakernel.candidates),
    Family(custom.candidates),
)
