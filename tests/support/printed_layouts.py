"""Longer layouts, as Triton 3.6, CuTe and CuTe DSL 4.9 printed them."""

TTGIR = """#loc = loc("matmul.py":7:0)
#mma = #ttg.nvidia_mma<{versionMajor = 2, versionMinor = 0, warpsPerCTA = [2, 2], instrShape = [16, 8]}>
#shared = #ttg.swizzled_shared<{vec = 8, perPhase = 1, maxPhase = 8, order = [1, 0]}>
#smem = #ttg.shared_memory"""

ATOM = """MMA_Atom
  ThrID:      _32:_1
  Shape_MNK:  (_16,_8,_16)
  LayoutA_TV: ((_4,_8),(_2,_2,_2)):((_32,_1),(_16,_8,_128))
  LayoutB_TV: ((_4,_8),(_2,_2)):((_16,_1),(_8,_64))
  LayoutC_TV: ((_4,_8),(_2,_2)):((_32,_1),(_16,_8))
"""


def tiled_mma(threads="(_32,_2,_2,_2):(_1,_64,_32,_128)", permutation="(_64,(_8,_2,_2):(_1,_16,_8),_64)"):
    return f"TiledMMA\n  ThrLayoutVMNK:  {threads}\n  PermutationMNK: {permutation}\n{ATOM}"


VOLTA_MMA = """TiledMMA
  ThrLayoutVMNK:  ((_4,_2),_2,_2,_1):((_1,_16),_8,_4,_0)
  PermutationMNK: (_,_,_)
MMA_Atom
  ThrID:      (_4,_2):(_1,_16)
  Shape_MNK:  (_8,_8,_4)
  LayoutA_TV: ((_4,_2),_4):((_8,_4),_1)
  LayoutB_TV: ((_4,_2),_4):((_8,_4),_1)
  LayoutC_TV: ((_2,_2,_2),(_2,_2,_2)):((_1,_16,_4),(_8,_2,_32))
"""

TILED_COPY = """TiledCopy
  Tiler_MN:       (_16,_64)
  TiledLayout_TV: ((_8,_16),_8):((_128,_1),_16)
Copy_Atom
  ThrID:        _1:_0
  ValLayoutSrc: (_1,_8):(_0,_1)
  ValLayoutDst: (_1,_8):(_0,_1)
  ValLayoutRef: (_1,_8):(_0,_1)
  ValueType:    16b
"""

DSL_TILED_MMA = """Tiled MMA
  Thr Layout VMNK: (32,2,2,1):(1,32,64,0)
  Permutation MNK: (32:1,(8,2,2):(1,16,8),16:1)
MMA Atom
  ThrID:           32:1
  Shape MNK:       (16,8,16)
  TV Layout A:     ((4,8),(2,2,2)):((32,1),(16,8,128))
  TV Layout B:     ((4,8),(2,2)):((16,1),(8,64))
  TV Layout C:     ((4,8),(2,2)):((32,1),(16,8))
"""

DSL_TILED_COPY = """Tiled Copy
  Tiler MN:        (32:1,16:1)
  TV Layout tiled: ((4,8,2,2),((2,2,2),(1,1))):((64,1,16,0),((32,8,256),(0,0)))
Copy Atom
  ThrID:           32:1
  TV Layout Src:   (32,8):(8,1)
  TV Layout Dst:   (32,(2,4)):(2,(1,64))
  Value type:      f16
"""
