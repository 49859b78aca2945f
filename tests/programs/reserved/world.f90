! Prints what a program can learn of MPI_COMM_WORLD, through the modules mpi and mpi_f08.
module callbacks
  use mpi
  implicit none
  integer :: rank
contains
  subroutine say(what, number)
    character(*) :: what
    integer :: number
    if (rank == 0) print '(a, 1x, i0)', what, number
  end subroutine

  subroutine on_copy(comm, key, state, value, copy, copied, error)
    integer :: comm, key, error
    integer(MPI_ADDRESS_KIND) :: state, value, copy
    logical :: copied
    call say('copied from', comm)
    copy = value + 1
    copied = .true.
    error = MPI_SUCCESS
  end subroutine

  subroutine on_delete(comm, key, value, state, error)
    integer :: comm, key, error
    integer(MPI_ADDRESS_KIND) :: state, value
    ! Open MPI 4.1 gives this callback no valid communicator.
    call say('deleted', int(value))
    error = MPI_SUCCESS
  end subroutine

  subroutine on_error(comm, code)
    integer :: comm, code
    call say('error on', comm)
  end subroutine
end module

subroutine by_f08(total, tag_bound)
  use mpi_f08
  implicit none
  integer :: total, tag_bound
  integer(MPI_ADDRESS_KIND) :: value
  logical :: found
  call MPI_Allreduce(1, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD)
  call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, value, found)
  tag_bound = merge(int(value), -1, found)
end subroutine

program world
  use callbacks
  implicit none
  integer :: size, total, bound, key, copy, handler, length, error
  integer(MPI_ADDRESS_KIND) :: value, nothing = 0
  character(MPI_MAX_OBJECT_NAME) :: name
  logical :: found
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, size, error)
  call say('size', size)
  call by_f08(total, bound)
  call say('sum', total)
  call say('largest tag', bound)
  call MPI_Comm_get_name(MPI_COMM_WORLD, name, length, error)
  call say(name(:length), length)

  call MPI_Comm_create_keyval(on_copy, on_delete, key, nothing, error)
  value = 41
  call MPI_Comm_set_attr(MPI_COMM_WORLD, key, value, error)
  call MPI_Comm_dup(MPI_COMM_WORLD, copy, error)
  call MPI_Comm_get_attr(copy, key, value, found, error)
  call say('the copy has', merge(int(value), -1, found))
  call MPI_Comm_get_attr(MPI_COMM_WORLD, key, value, found, error)
  call say('the world has', merge(int(value), -1, found))
  call MPI_Attr_get(copy, MPI_TAG_UB, bound, found, error)
  call say('the copy has a largest tag', merge(1, 0, found))
  call MPI_Comm_free(copy, error)
  call MPI_Comm_delete_attr(MPI_COMM_WORLD, key, error)

  call MPI_Comm_create_errhandler(on_error, handler, error)
  call MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler, error)
  call MPI_Send(rank, 1, MPI_INTEGER, size, 0, MPI_COMM_WORLD, error)
  call MPI_Finalize(error)
end program
