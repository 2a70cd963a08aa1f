! Scenarios in the manner of scenarios.h. Flang names no file for a directive, and no variable that is mapped implicitly.
program waste
  implicit none
  integer, parameter :: n = 8192, steps = 6
  integer, allocatable :: a(:), spare(:)
  integer :: table(n), total, step
  character(40) :: scenario

  allocate (a(n), spare(n), source=1)
  table = 2
  total = 0
  call get_environment_variable('SCENARIO', scenario)
  select case (scenario)
  case ('duplicate')
    do step = 1, steps
      !$omp target map(to: a) map(tofrom: total) ! finds: a | duplicate transfer, repeated allocation | !$omp target data map(to: a)
      total = total + a(1)
      !$omp end target
    end do
  case ('unused')
    !$omp target enter data map(to: a, spare) ! finds: spare | unused transfer, unused allocation | remove spare
    !$omp target map(tofrom: total)
    total = steps*a(1)
    !$omp end target
    !$omp target exit data map(delete: a, spare)
  case ('implicit')
    do step = 1, steps
      !$omp target ! finds: table | implicit map, round trip, repeated allocation | map(tofrom: table)
      table(1) = table(1) + 1
      !$omp end target
    end do
    total = table(1) - 2
  case ('mended')
    !$omp target data map(to: a) map(tofrom: table)
    do step = 1, steps
      !$omp target
      table(1) = table(1) + a(1)
      !$omp end target
    end do
    !$omp end target data
    total = table(1) - 2
  end select
  if (total /= steps) error stop 'wrong total'
end program
