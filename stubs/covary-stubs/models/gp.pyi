from covary.models import *
