! No clause names any array. The host reads one through a module, and exchanges halos through updates that do nothing yet.
module fields
  implicit none
  integer, parameter :: n = 8192
  type grid_t
    real(8), allocatable :: weight(:)
  end type
  type(grid_t) :: grid
  real(8), allocatable :: pressure(:)
  real(8) :: outgoing(64), incoming(64)
contains
  subroutine relax(old, factor, new)
    real(8) :: old(n), factor(n), new(:)
    integer :: i
    !$omp target teams distribute parallel do
    do i = 1, n
      new(i) = factor(i)*(old(i) + old(mod(i, n) + 1)) + incoming(mod(i, 64) + 1)
    end do
  end subroutine

  subroutine advance(new)
    real(8) :: new(n)
    integer :: i
    !$omp target teams distribute parallel do nowait
    do i = 1, n
      pressure(i) = new(i)
      if (i <= 64) outgoing(i) = new(i)
    end do
    !$omp taskwait
    !$omp target update from(outgoing)
    incoming = outgoing(64:1:-1)/8
    !$omp target update to(incoming)
  end subroutine

  subroutine show()
    print *, sum(pressure)
  end subroutine
end module

program port
  use fields
  implicit none
  real(8), allocatable :: work(:)
  integer :: step, i

  allocate (pressure(n), work(n), grid%weight(n))
  pressure = [(mod(i, 17), i=1, n)]
  grid%weight = 0.4d0
  work = 0
  incoming = 1
  outgoing = 0
  do step = 1, 60
    call relax(pressure, grid%weight, work)
    call advance(work)
    if (mod(step, 20) == 0) call show()
  end do
  print *, sum(pressure), sum(work), sum(incoming)
end program
