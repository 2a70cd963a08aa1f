! Every kind of array is mapped implicitly, so that Flang names none.
module fields
  type grid_t
    real(8), allocatable :: u(:), v(:, :)
  end type
  type(grid_t) :: grid
  real(8), allocatable :: pressure(:)
  real(8) :: fixed(300)
contains
  subroutine damp(explicit, assumed, n)
    integer :: n, i
    real(8) :: explicit(n), assumed(:), automatic(n), local(700)
    automatic = 1
    local = 2
    !$omp target teams distribute parallel do
    do i = 1, n
      explicit(i) = assumed(i) + fixed(1) + pressure(1) + automatic(i) + local(1)
    end do
  end subroutine
end module

program names
  use fields
  real(8), allocatable :: a(:), b(:)
  real(8), pointer :: aimed(:)
  allocate (pressure(400), a(500), b(500), aimed(600), grid%u(100), grid%v(30, 30), source=1d0)
  do k = 1, 3
    call damp(a, b, size(a))
    !$omp target
    grid%v(1, 1) = aimed(1)
    !$omp end target
  end do
end program
