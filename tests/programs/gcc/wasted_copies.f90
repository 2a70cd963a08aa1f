! The profiler names an array that is copied in each step, and advises in OpenACC's words.
! flags: -fopenacc
! builds: pie
! under: profile
! says: "!$acc data" "heat" "wasted_copies.f90:"
! never-says: "!$omp" "target data" "map("
program main
  real(8), allocatable :: heat(:)
  allocate (heat(200000)); heat = 1
  do k = 1, 20
    !$acc parallel loop copy(heat)
    do i = 1, size(heat)
      heat(i) = heat(i) + k
    end do
  end do
  if (heat(7) /= 211) error stop
end program
