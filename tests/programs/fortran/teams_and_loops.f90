! Every iteration runs once, and the teams and threads that the clauses ask for really share the work.
! env: OMP_NUM_THREADS=4 KMP_TEAMS_THREAD_LIMIT=8
program teams_and_loops
  use omp_lib
  implicit none
  integer, parameter :: n = 103
  integer :: visits(n), team(n), thread(n), grid(7, -2:3, 5), i, j, k, last, none
  integer(8) :: wide

  visits = 0
  !$omp target teams distribute parallel do num_teams(3) thread_limit(2)
  do i = 1, n
    visits(i) = visits(i) + 1
    team(i) = omp_get_team_num()
    thread(i) = omp_get_thread_num()
  end do
  if (any(visits /= 1)) error stop 'combined: an iteration was lost or repeated'
  if (.not. all([((any(team == i .and. thread == j), i = 0, 2), j = 0, 1)])) error stop 'combined: a thread was idle'
  if (maxval(team) /= 2 .or. maxval(thread) /= 1) error stop 'combined: too many teams or threads'

  !$omp target teams distribute parallel do
  do i = 1, n
    thread(i) = omp_get_team_num() * omp_get_num_threads() + omp_get_thread_num()
  end do
  if (maxval(thread) < 3) error stop 'without clauses, the loop does not use all threads'

  !$omp target teams distribute
  do i = n, 1, -1
    visits(i) = visits(i) + 1
    team(i) = omp_get_team_num()
  end do
  if (any(visits /= 2) .or. maxval(team) < 3) error stop 'distribute alone does not use all threads'

  !$omp target teams distribute num_teams(200)
  do wide = 5000000001_8, 5000000000_8 + n
    visits(wide - 5000000000_8) = visits(wide - 5000000000_8) + 1
  end do
  if (any(visits /= 3)) error stop 'more teams than iterations, with a 64-bit index'

  none = 0
  !$omp target teams distribute parallel do
  do i = 1, none
    visits(i) = 0
  end do
  !$omp target teams loop
  do i = 1, n
    visits(i) = visits(i) + 1
  end do
  if (any(visits /= 4)) error stop 'an empty loop, or teams loop'

  grid = 0
  !$omp target teams distribute parallel do collapse(3) num_teams(4)
  do k = 1, 5
    do j = 3, -2, -1
      do i = 1, 7, 2
        grid(i, j, k) = grid(i, j, k) + 1
      end do
    end do
  end do
  !$omp target teams distribute num_teams(2)
  do k = 1, 5
    !$omp parallel do collapse(2)
    do j = -2, 3
      do i = 2, 7, 2
        grid(i, j, k) = grid(i, j, k) + 1
      end do
    end do
  end do
  if (any(grid /= 1)) error stop 'collapse'

  !$omp target parallel do num_threads(5) lastprivate(last) map(from: last)
  do i = 1, n
    thread(i) = omp_get_thread_num()
    last = 2*i
  end do
  if (maxval(thread) /= 4 .or. last /= 2*n) error stop 'parallel do'

  !$omp target parallel do if(parallel: none > 0)
  do i = 1, n
    thread(i) = omp_get_num_threads()
  end do
  if (any(thread /= 1)) error stop 'a false if clause'
end program
