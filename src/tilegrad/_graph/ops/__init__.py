"""All operations, under one name. Each is defined once, in the file of its family.

That file has its shape rule (the function or method that makes its node), its gradient, its
float64 reference and, unless it is a primitive, its decomposition.
"""

from tilegrad._graph.composite import *
from tilegrad._graph.node import *
from tilegrad._graph.ops.activations import *
from tilegrad._graph.ops.attention import *
from tilegrad._graph.ops.collectives import *
from tilegrad._graph.ops.convolution import *
from tilegrad._graph.ops.elementwise import *
from tilegrad._graph.ops.gather import *
from tilegrad._graph.ops.movement import *
from tilegrad._graph.ops.normalization import *
from tilegrad._graph.ops.pooling import *
from tilegrad._graph.ops.products import *
from tilegrad._graph.ops.random import *
from tilegrad._graph.ops.recurrent import *
from tilegrad._graph.ops.reductions import *
from tilegrad._graph.ops.segments import *
from tilegrad._graph.ops.softmaxes import *
from tilegrad._graph.ops.windows import *
from tilegrad._graph.outputs import *
