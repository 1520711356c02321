from covary.models.pyro import *
