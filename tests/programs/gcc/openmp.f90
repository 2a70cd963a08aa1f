! Descriptors, optional arguments, components and module variables reach the device.
! flags: -fopenmp
module fields
  implicit none
  real(8), allocatable :: weights(:)
  integer :: factor = 2
  !$omp declare target(weights, factor)
  type grid
    integer :: n
    real(8), pointer :: u(:)
  end type
contains
  real(8) function weight(i)
    integer, value :: i
    !$omp declare target
    weight = factor*weights(i)
  end function

  subroutine add(a, b, extra)
    real(8), allocatable :: a(:)
    real(8) :: b(:)
    real(8), optional :: extra(:)
    integer :: i
    !$omp target teams distribute parallel do map(a, b, extra)
    do i = lbound(a, 1), ubound(a, 1)
      a(i) = a(i) + b(i + 2) + weight(i)
      if (present(extra)) a(i) = a(i) + extra(1)
    end do
  end subroutine
end module

program main
  use fields
  implicit none
  real(8), allocatable :: a(:)
  real(8) :: b(10), extra(1)
  type(grid) :: g
  allocate (a(-1:8), weights(-1:8), g%u(5))
  a = 1; b = 10; weights = 100; extra = 1000; g%u = 3
  !$omp target enter data map(to: a, weights)
  factor = 0; weights = 0
  call add(a, b)
  call add(a, b, extra)
  if (any(a /= 1)) error stop 'the host saw the device copy'
  !$omp target exit data map(from: a) map(delete: weights)
  if (any(a /= 1421)) error stop 'wrong sums'

  !$omp target data map(g%u)
  g%u(2) = 50
  !$omp target map(g%u)
  g%u(1) = g%u(2) + size(g%u)
  !$omp end target
  !$omp end target data
  if (g%u(1) /= 8) error stop 'wrong component'
end program
