from covary.models.gplvm import *
