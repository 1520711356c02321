from covary.means import *
