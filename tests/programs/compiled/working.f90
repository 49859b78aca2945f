! Computes until it is ended.
module physics
contains
  subroutine chemistry(total)
    real(8) :: total
    integer :: cell
    do cell = 1, 1000000
      total = total + sin(dble(cell)) * cos(total)
    end do
  end subroutine
end module

program working
  use mpi
  use physics
  integer :: error
  real(8) :: total = 0
  call MPI_Init(error)
  do
    call chemistry(total)
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  end do
end program
