! Flang maps a `private` array tofrom. With `nowait`, it is copied back after its routine has returned, over another
! routine's locals. The checker must say so.
! exit: 23
! says: "missing wait" "copies `work`" "returned"
program main
  real(8) :: field(64)
  integer :: token, hit
  field = 1
  !$omp target enter data map(to: field)
  call launch(field, token)
  call bystander(hit)
  !$omp target exit data map(from: field)
  print *, 'locals overwritten:', hit
contains
  subroutine launch(f, token)
    real(8) :: f(64), work(512), s
    integer :: token, i, j
    !$omp target teams distribute parallel do private(work, s) depend(inout: token) nowait ! <- here
    do i = 1, 64
      work = f(i)
      s = 0
      do j = 1, 600000
        s = s + sqrt(work(1 + mod(j, 512)) + s)
      end do
      f(i) = s
    end do
  end subroutine
  subroutine bystander(hit)
    integer, volatile :: mine(4096)
    integer :: hit, t0, t1, rate
    call system_clock(t0, rate)
    do
      call system_clock(t1)
      if (t1 - t0 > rate / 10) exit
    end do
    mine = 7
    !$omp taskwait
    hit = count(mine /= 7)
  end subroutine
end program
