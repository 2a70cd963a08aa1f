! Heat spreading through a square plate whose edges are held at zero, by explicit finite differences.
!
! The plate starts as one sine hump, which keeps its shape and fades at a known rate, so the result can be checked.
program heat
  use omp_lib
  implicit none
  integer, parameter :: last = 128, steps = 2000
  ! The time step, in units of the cell's area over the diffusivity. Above 0.25 the scheme is unstable.
  real(8), parameter :: rate = 0.2d0
  real(8), parameter :: angle = acos(-1d0)/last, fading = 1 - 8*rate*sin(angle/2)**2
  real(8), allocatable :: a(:, :), b(:, :)
  real(8) :: exact
  logical :: on_host
  integer :: x, y, done

  !$omp target map(from: on_host)
  on_host = omp_is_initial_device()
  !$omp end target
  if (on_host) error stop 'the regions ran on the host, not on a device'

  allocate (a(0:last, 0:last), b(0:last, 0:last), source=0d0)
  do y = 1, last - 1
    do x = 1, last - 1
      a(x, y) = 100*sin(angle*x)*sin(angle*y)
    end do
  end do

  !$omp target data map(tofrom: a) map(to: b)
  do done = 2, steps, 2
    call step(a, b)
    call step(b, a)
  end do
  !$omp end target data

  exact = 100*fading**steps
  print '(a, i0, 2(a, f0.3), a)', 'step ', steps, ': the centre is at ', maxval(a), ' degrees (exact: ', exact, ')'
  if (.not. abs(maxval(a) - exact) < 1d-6) error stop 'the result is wrong'
contains
  subroutine step(now, next)
    real(8), intent(in) :: now(0:last, 0:last)
    real(8), intent(inout) :: next(0:last, 0:last)
    integer :: x, y
    !$omp target teams distribute parallel do private(x)
    do y = 1, last - 1
      do x = 1, last - 1
        next(x, y) = now(x, y) + rate*(now(x - 1, y) + now(x + 1, y) + now(x, y - 1) + now(x, y + 1) - 4*now(x, y))
      end do
    end do
  end subroutine
end program
