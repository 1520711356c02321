from covary.lazy import *
