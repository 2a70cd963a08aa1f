! The checker names the array and the line of a stale read.
! flags: -fopenmp
! under: check
! exit: 23
! says: "stale on device" "target update to(forcing)"
program main
  real(8), allocatable :: forcing(:), answer(:)
  allocate (forcing(1000), answer(1000)); forcing = 1
  !$omp target data map(to: forcing)
  call random_number(forcing)
  !$omp target teams distribute parallel do map(from: answer)
  do i = 1, 1000
    answer(i) = 2*forcing(i) ! <- here
  end do
  !$omp end target data
  print *, answer(5)
end program
