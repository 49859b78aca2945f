! One exchange through each of Fortran's three interfaces.
module by_header
  implicit none
  include 'mpif.h'
contains
  subroutine pass_on(rank, got)
    integer :: rank, got, request, round, error
    call MPI_Irecv(got, 1, MPI_INTEGER, 1 - rank, 7, MPI_COMM_WORLD, request, error)
    do round = 1, 3
      call MPI_Barrier(MPI_COMM_WORLD, error)
    end do
    call MPI_Barrier(MPI_COMM_WORLD, error) ! again
    call MPI_Send(rank, 1, MPI_INTEGER, 1 - rank, 7, MPI_COMM_WORLD, error)
    call MPI_Wait(request, MPI_STATUS_IGNORE, error)
    call MPI_Allreduce(MPI_IN_PLACE, got, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  end subroutine
end module

module by_module
  use mpi
  implicit none
contains
  subroutine pass_on(rank, got)
    integer :: rank, got, request, round, error
    call MPI_Irecv(got, 1, MPI_INTEGER, 1 - rank, 7, MPI_COMM_WORLD, request, error)
    do round = 1, 3
      call MPI_Barrier(MPI_COMM_WORLD, error)
    end do
    call MPI_Barrier(MPI_COMM_WORLD, error) ! again
    call MPI_Send(rank, 1, MPI_INTEGER, 1 - rank, 7, MPI_COMM_WORLD, error)
    call MPI_Wait(request, MPI_STATUS_IGNORE, error)
    call MPI_Allreduce(MPI_IN_PLACE, got, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  end subroutine
end module

module by_f08
  use mpi_f08
  implicit none
contains
  subroutine pass_on(rank, got)
    integer :: rank, got, round
    type(MPI_Request) :: request
    call MPI_Irecv(got, 1, MPI_INTEGER, 1 - rank, 7, MPI_COMM_WORLD, request)
    do round = 1, 3
      call MPI_Barrier(MPI_COMM_WORLD)
    end do
    call MPI_Barrier(MPI_COMM_WORLD) ! again
    call MPI_Send(rank, 1, MPI_INTEGER, 1 - rank, 7, MPI_COMM_WORLD)
    call MPI_Wait(request, MPI_STATUS_IGNORE)
    call MPI_Allreduce(MPI_IN_PLACE, got, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD)
  end subroutine
end module

program ring
  use mpi
  use by_header, only: first => pass_on
  use by_module, only: second => pass_on
  use by_f08, only: third => pass_on
  implicit none
  integer :: rank, sums(3), error
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call first(rank, sums(1))
  call second(rank, sums(2))
  call third(rank, sums(3))
  if (rank == 0) print '(i0)', product(sums)
  call MPI_Finalize(error)
end program
