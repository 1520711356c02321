from covary.metrics import *
