"""Solves a Poisson problem with PETSc, which calls MPI from its own compiled code."""

from petsc4py import PETSc

SIZE = 40

matrix = PETSc.Mat().createAIJ([SIZE, SIZE], nnz=3)
for row in range(*matrix.getOwnershipRange()):
    columns = [column for column in (row - 1, row, row + 1) if 0 <= column < SIZE]
    matrix.setValues([row], columns, [2 if column == row else -1 for column in columns])
matrix.assemble()
solution, load = matrix.createVecs()
load.set(1)
solver = PETSc.KSP().create()
solver.setOperators(matrix)
solver.setType("cg")
solver.getPC().setType("jacobi")
solver.solve(load, solution)
length = solution.norm()
PETSc.Sys.Print(solver.getIterationNumber(), repr(length))
