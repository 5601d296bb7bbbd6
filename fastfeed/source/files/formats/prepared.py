from fastfeed.source.files.prepared import Prompting as Prompting  # MOVED
from fastfeed.source.files.prepared import _Bits as _Bits  # MOVED
from fastfeed.source.files.prepared import prompting_of as prompting_of  # MOVED
from fastfeed.source.files.prepared import write as write  # MOVED
