! Runs one scenario, as the C programs do. Its arrays are allocatable whatever the third argument says.
program arrays
  implicit none
  character(32) :: name, word
  real(8), allocatable :: grid(:), spare(:)
  real(8) :: total, table(100)
  integer :: n, i, wrong
  call get_command_argument(1, name)
  call get_command_argument(2, word)
  read (word, *) n
  call get_command_argument(4, word)
  wrong = merge(1, 0, word == 'wrong')
  allocate (grid(n), spare(n))
  grid = 0
  spare = 0
  table = 0
  total = 0
  select case (name)

  ! finds: "out of bounds" "past the end of `grid`"
  case ('loop_too_long')
    !$omp target teams distribute parallel do map(tofrom: grid) ! <- here
    do i = 1, n + wrong
      grid(i) = i ! <- here
    end do

  ! finds: "uninitialised read" "`grid`"
  case ('from_only')
    !$omp target map(from: grid)
    if (wrong == 0) grid(n) = 0
    grid(1) = grid(n) + 1 ! <- here
    !$omp end target

  ! finds: "stale on device" "`table`"
  case ('update_forgotten')
    !$omp target enter data map(to: table) ! <- here
    table(mod(n, 100)) = 1
    !$omp target update to(table) if (wrong == 0)
    !$omp target map(tofrom: total)
    total = table(mod(n, 100)) ! <- here
    !$omp end target
    !$omp target exit data map(delete: table)

  ! finds: "stale on host" "`grid`"
  case ('result_not_copied_back')
    !$omp target data map(to: grid) ! <- here
    call fill(grid)
    call fill(spare)
    !$omp target update from(grid) if (wrong == 0)
    !$omp end target data
    print *, grid(n) ! <- here

  ! finds: "freed while mapped" "`spare`"
  case ('deallocated')
    !$omp target enter data map(to: spare) ! <- here
    !$omp target exit data map(delete: spare) if (wrong == 0)
    deallocate (spare) ! <- here

  case default
    error stop 'there is no such scenario'
  end select

contains
  subroutine fill(values)
    real(8) :: values(:)
    integer :: j
    !$omp target teams distribute parallel do map(tofrom: values)
    do j = 1, size(values)
      values(j) = j
    end do
  end subroutine
end program
